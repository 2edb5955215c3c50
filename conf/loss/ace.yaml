_target_: mindgap.methods.losses.ACELoss
