# @package _global_
defaults:
  - override /stream: current
  - override /memory: finished
  - override /parts: [agem]

strategy:
  _target_: mindgap.training.strategies.AGEM
