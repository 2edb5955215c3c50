_target_: mindgap.methods.memory.Carried
