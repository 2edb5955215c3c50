_target_: mindgap.methods.streams.replay
_partial_: true
