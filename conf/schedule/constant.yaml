_target_: mindgap.methods.schedules.Constant
