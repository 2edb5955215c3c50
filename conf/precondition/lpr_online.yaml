# @package _global_
omega0: 4
refresh: 30
precondition:
  _target_: mindgap.methods.lpr.transforms.OnlineLPR
  omega0: ${omega0}
  refresh: ${refresh}
  beta: 2
