# Predicts with the head of the live network.

head:
  _target_: mindgap.methods.readouts.Readout
