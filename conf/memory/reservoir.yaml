# Keeps every example seen so far with the same chance.

_target_: mindgap.methods.memory.Reservoir
