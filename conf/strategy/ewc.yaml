# @package _global_
defaults:
  - override /stream: current
  - override /parts: [ewc]

strategy:
  _target_: mindgap.training.strategies.EWC
