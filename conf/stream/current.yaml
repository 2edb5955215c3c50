# A batch holds `batch_size` examples of the current task, in shuffled epochs.

_target_: mindgap.methods.streams.current
_partial_: true
