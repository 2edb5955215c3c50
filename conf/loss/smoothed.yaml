# @package _global_
# Cross-entropy with label smoothing on a linear head, which keeps the logits bounded (Szegedy et al. 2016).

smoothing: 0.1  # The fraction of each target that is spread over all classes.
loss:
  _target_: mindgap.methods.losses.SmoothedLoss
  smoothing: ${smoothing}
