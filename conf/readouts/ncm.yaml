ncm:
  _target_: mindgap.methods.readouts.NearestClassMean
  normalize: true
