# @package _global_
average_decay: 0.98
readouts:
  ema_ncm:
    _target_: mindgap.methods.readouts.NearestClassMean
    averaged: true
    normalize: true
