distance:
  _target_: distance.Distance
