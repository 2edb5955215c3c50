# @package _global_
scale: 10
loss:
  _target_: mindgap.methods.losses.BalancedLoss
  scale: ${scale}
