# @package _global_
# mindgap's own LPR, which preconditions every layer with its bias from the first step. It uses P = (1 + ω)(I + ω C)⁻¹,
# where C is the second moment of the layer's inputs.

omega: 1  # The strength ω.
refresh: 50  # The number of updates after which P is computed again.
max_step: 1  # The limit on how far one update moves the layers' outputs, or `null` for none.
precondition:
  _target_: mindgap.methods.lpr.adaptive.AdaptiveLPR
  omega: ${omega}
  refresh: ${refresh}
  max_step: ${max_step}
  rows: 32  # The number of examples from the memory that give C. As many again come from the batch.
