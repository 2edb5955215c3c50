# @package _global_
smoothing: 0.1
loss:
  _target_: mindgap.methods.losses.SmoothedLoss
  smoothing: ${smoothing}
