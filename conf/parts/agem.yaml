# A-GEM, which projects the gradient wherever it conflicts with the gradient on the memory (Chaudhry et al. 2019).

agem:
  _target_: mindgap.methods.baselines.projections.AGEM
  rows: ${replay_size}  # The number of examples from the memory that give the reference gradient.
