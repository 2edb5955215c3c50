# @package _global_
average_decay: 0.98
readouts:
  ema:
    _target_: mindgap.methods.readouts.Readout
    averaged: true
