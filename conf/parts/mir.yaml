# Maximally interfered retrieval, which replays the examples whose loss an SGD step on the incoming ones would raise
# most (Aljundi et al. 2019).

mir:
  _target_: mindgap.methods.baselines.mir.MIR
  pool: 5  # The number of candidates that are drawn for each replayed example.
