derpp:
  _target_: mindgap.methods.baselines.derpp.DERpp
  alpha: 0.1  # on the stored outputs
  beta: 0.5  # on the labels
