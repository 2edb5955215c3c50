# Binary cross-entropy for each class so far, summed over the classes, on a linear head.

_target_: mindgap.methods.losses.SigmoidLoss
