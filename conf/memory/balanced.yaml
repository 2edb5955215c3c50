_target_: mindgap.methods.memory.Balanced
