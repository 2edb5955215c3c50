# @package _global_
defaults:
  - override /stream: replay
  - override /loss: angular

strategy:
  _target_: mindgap.training.strategies.Angular

recipe: angular  # a file in conf/recipes/, which fits the scales and the rate to the model
