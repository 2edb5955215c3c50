# @package _global_
# Like `balanced`, but adjusts each logit by the class's expected count among the replayed examples, rather than by its
# count in this draw.

scale: 10  # The factor that turns cosines into logits.
loss:
  _target_: mindgap.methods.losses.AdjustedLoss
  scale: ${scale}
