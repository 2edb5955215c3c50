# @package _global_
# Like `angular`, but adds log(the class's count in the batch + ½) to each logit in training, which offsets a batch's
# bias towards new classes (Menon et al. 2021).

scale: 10  # The factor that turns cosines into logits.
loss:
  _target_: mindgap.methods.losses.BalancedLoss
  scale: ${scale}
