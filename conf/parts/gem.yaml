# GEM, which projects the gradient so that it conflicts with no earlier task's gradient on the memory (Lopez-Paz and
# Ranzato 2017).

gem:
  _target_: mindgap.methods.baselines.projections.GEM
  margin: 0.5  # The smallest multiplier that the paper's dual problem may give an earlier task's gradient.
