head:
  _target_: mindgap.methods.readouts.Readout
