# @package _global_
s_min: 5
s_max: 10
class_weight_length: null  # of each class's weight vector at the start; null keeps torch's, about 0.6
loss:
  _target_: mindgap.methods.losses.AARLoss
  s_min: ${s_min}
  s_max: ${s_max}
