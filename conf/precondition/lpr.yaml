# @package _global_
omega: 0.01
precondition:
  _target_: mindgap.methods.lpr.transforms.TaskwiseLPR
  omega: ${omega}
  rows: 500  # of each task
