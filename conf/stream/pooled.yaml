# A batch holds `batch_size` examples, from shuffled epochs over the current task and the memory at its start together.

_target_: mindgap.methods.streams.pooled
_partial_: true
