_target_: mindgap.methods.streams.joint
_partial_: true
