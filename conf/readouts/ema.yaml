# @package _global_
# Predicts with the head of an exponential moving average of the weights and running statistics.

average_decay: 0.98  # The decay of the moving average, or `auto` to follow the task's length.
readouts:
  ema:
    _target_: mindgap.methods.readouts.Readout
    averaged: true  # Whether the read-out uses the averaged weights.
