# Keeps the learning rate constant.

_target_: mindgap.methods.schedules.Constant
