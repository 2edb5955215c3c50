# @package _global_
defaults:
  - override /stream: current
  - override /parts: [lwf]

strategy:
  _target_: mindgap.training.strategies.LwF
