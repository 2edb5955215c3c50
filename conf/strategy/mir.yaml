# @package _global_
# The baseline MIR, which replays the examples that the next update would hurt most.

defaults:
  - override /stream: current
  - override /parts: [mir]

strategy:
  _target_: mindgap.training.strategies.MIR
