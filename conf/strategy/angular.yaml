# @package _global_
# Replay with a cosine head of a fixed scale.

defaults:
  - override /stream: replay
  - override /loss: angular

strategy:
  _target_: mindgap.training.strategies.Angular

recipe: angular  # The recipe that adapts the scales and the learning rate to the model.

tune:
  space:
    scale: around(4)  # The values that `mindgap tune` tries.
