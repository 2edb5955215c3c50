# @package _global_
# The baseline GEM, which projects the gradient against that of each earlier task.

defaults:
  - override /stream: current
  - override /memory: finished
  - override /parts: [gem]

strategy:
  _target_: mindgap.training.strategies.GEM

tune:
  space:
    parts.gem.margin: around(10)  # The values that `mindgap tune` tries.
