mir:
  _target_: mindgap.methods.baselines.mir.MIR
  pool: 5  # candidates for each replayed row
