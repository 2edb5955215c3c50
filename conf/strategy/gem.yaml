# @package _global_
defaults:
  - override /stream: current
  - override /memory: finished
  - override /parts: [gem]

strategy:
  _target_: mindgap.training.strategies.GEM
