# Asymmetric cross-entropy, in which incoming examples compete only among their batch's classes and those not yet seen
# (Caccia et al. 2022). It cannot learn new classes with `memory=finished`.

_target_: mindgap.methods.losses.ACELoss
