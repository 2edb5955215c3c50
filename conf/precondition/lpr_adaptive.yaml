# @package _global_
omega: 1
refresh: 50
max_step: 1
precondition:
  _target_: mindgap.methods.lpr.adaptive.AdaptiveLPR
  omega: ${omega}
  refresh: ${refresh}
  max_step: ${max_step}
  rows: 32  # of the memory, and as many of the batch
