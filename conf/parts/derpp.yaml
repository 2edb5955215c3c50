# DER++, which replays both the labels and the outputs that examples had when they entered the memory (Buzzega et al.
# 2020).

derpp:
  _target_: mindgap.methods.baselines.derpp.DERpp
  alpha: 0.1  # The weight of the mean squared difference from the stored outputs.
  beta: 0.5  # The weight of the cross-entropy on the stored labels.
