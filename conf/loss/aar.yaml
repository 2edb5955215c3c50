# @package _global_
s_min: 10
s_max: 20
loss:
  _target_: mindgap.methods.losses.AARLoss
  s_min: ${s_min}
  s_max: ${s_max}
