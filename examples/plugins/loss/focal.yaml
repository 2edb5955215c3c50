# @package _global_
gamma: 2
loss:
  _target_: focal.FocalLoss
  gamma: ${gamma}
