# @package _global_
scale: 10
loss:
  _target_: mindgap.methods.losses.AdjustedLoss
  scale: ${scale}
