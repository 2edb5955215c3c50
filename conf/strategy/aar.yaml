# @package _global_
# Adaptive Angular Replay: replay with a cosine head whose scales change during each task.

defaults:
  - override /stream: replay
  - override /loss: aar

strategy:
  _target_: mindgap.training.strategies.AAR

recipe: angular  # The recipe that adapts the scales and the learning rate to the model.

tune:
  space:
    s_min: around(4)  # The values that `mindgap tune` tries.
    s_max: around(4)  # The values that `mindgap tune` tries.
