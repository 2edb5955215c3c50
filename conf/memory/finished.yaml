_target_: mindgap.methods.memory.Finished
