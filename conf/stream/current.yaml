_target_: mindgap.methods.streams.current
_partial_: true
