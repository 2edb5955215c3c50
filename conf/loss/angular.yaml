# @package _global_
scale: 5
class_weight_length: null  # of each class's weight vector at the start; null keeps torch's, about 0.6
loss:
  _target_: mindgap.methods.losses.AngularLoss
  scale: ${scale}
