_target_: mindgap.methods.context.GradientTransform
