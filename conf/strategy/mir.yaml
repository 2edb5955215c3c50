# @package _global_
defaults:
  - override /stream: current
  - override /parts: [mir]

strategy:
  _target_: mindgap.training.strategies.MIR
