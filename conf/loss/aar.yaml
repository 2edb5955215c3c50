# @package _global_
# The loss of Adaptive Angular Replay, which is `angular` with scales that change during each task. After t of T steps,
# the scale is s_min + D sin²(πt/T) for incoming examples and s_min + D cos²(πt/T) for replayed ones, where D = s_max −
# s_min.

s_min: 5  # The lowest scale.
s_max: 10  # The highest scale.
class_weight_length: null  # The initial length of each class's weight vector. `null` keeps torch's, about 0.6.
loss:
  _target_: mindgap.methods.losses.AARLoss
  s_min: ${s_min}
  s_max: ${s_max}
