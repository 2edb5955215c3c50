_target_: mindgap.methods.memory.Reservoir
