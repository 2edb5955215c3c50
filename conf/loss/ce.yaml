_target_: mindgap.methods.losses.Loss
