# @package _global_
# Predicts the nearest class mean, like `ncm`, but with the features of the averaged weights.

average_decay: 0.98  # The decay of the moving average, or `auto` to follow the task's length.
readouts:
  ema_ncm:
    _target_: mindgap.methods.readouts.NearestClassMean
    averaged: true  # Whether the read-out uses the averaged weights.
    normalize: true  # Whether features and class means are scaled to length 1 first.
