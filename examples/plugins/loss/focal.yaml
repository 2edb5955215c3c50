# @package _global_
# The line above puts these keys at the top level, so that `gamma=1` works on the command line.
gamma: 2
loss:
  _target_: focal.FocalLoss
  gamma: ${gamma}
