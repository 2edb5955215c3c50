# @package _global_
# The baseline A-GEM, which projects the gradient with the help of a memory.

defaults:
  - override /stream: current
  - override /memory: finished
  - override /parts: [agem]

strategy:
  _target_: mindgap.training.strategies.AGEM
