# Elastic weight consolidation, which adds λ/2 · Σ F (θ − θ\*)² for each finished task, where F is the diagonal of the
# Fisher information (Kirkpatrick et al. 2017).

ewc:
  _target_: mindgap.methods.baselines.ewc.EWC
  strength: 10  # The penalty's weight λ. With SGD, training diverges where `lr` · λ · F exceeds 2.
  rows: 1000  # The number of examples of each task from which F is estimated.
