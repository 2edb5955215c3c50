# A batch holds `batch_size` examples of the current task and `replay_size` examples from the memory.

_target_: mindgap.methods.streams.replay
_partial_: true
