# @package _global_
defaults:
  - override /stream: replay
  - override /loss: aar

strategy:
  _target_: mindgap.training.strategies.AAR

recipe: angular  # a file in conf/recipes/, which fits the scales and the rate to the model
