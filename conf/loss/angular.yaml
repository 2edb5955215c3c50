# @package _global_
# Cross-entropy on a cosine head, whose logits are the scaled cosines between the features and each class's weight
# vector.

scale: 5  # The factor that turns cosines into logits.
class_weight_length: null  # The initial length of each class's weight vector. `null` keeps torch's, about 0.6.
loss:
  _target_: mindgap.methods.losses.AngularLoss
  scale: ${scale}
