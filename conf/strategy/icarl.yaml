# @package _global_
# The baseline iCaRL, which chooses its memory by herding, distils the old classes, and predicts by class means.

defaults:
  - override /stream: pooled
  - override /memory: herding
  - override /loss: sigmoid
  - override /parts: [icarl]
  - override /readouts: [ncm]

strategy:
  _target_: mindgap.training.strategies.ICaRL

one_mean: true  # The paper weights every example alike.
