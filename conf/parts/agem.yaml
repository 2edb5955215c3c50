agem:
  _target_: mindgap.methods.baselines.projections.AGEM
  rows: ${replay_size}  # for the reference gradient
