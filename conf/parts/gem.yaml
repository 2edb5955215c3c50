gem:
  _target_: mindgap.methods.baselines.projections.GEM
  margin: 0.5
