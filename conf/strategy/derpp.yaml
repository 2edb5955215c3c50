# @package _global_
defaults:
  - override /stream: current
  - override /parts: [derpp]

strategy:
  _target_: mindgap.training.strategies.DERPlusPlus
