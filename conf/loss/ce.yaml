# Cross-entropy on a linear head.

_target_: mindgap.methods.losses.Loss
