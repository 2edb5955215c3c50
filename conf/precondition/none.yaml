# No preconditioning, so the optimizer takes its own step.

_target_: mindgap.methods.context.GradientTransform
