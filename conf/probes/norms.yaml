# Measures the mean feature norm of the memory's examples and of the current task's examples.

norms:
  _target_: mindgap.training.probes.NormProbe
  _partial_: true
  rows: 100  # The number of examples of each of the two kinds.
