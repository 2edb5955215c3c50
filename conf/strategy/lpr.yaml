# @package _global_
defaults:
  - override /stream: joint
  - override /precondition: lpr

strategy:
  _target_: mindgap.training.strategies.LPRStrategy
