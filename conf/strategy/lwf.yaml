# @package _global_
# The baseline LwF, which distils from the model at the latest switch and needs no memory.

defaults:
  - override /stream: current
  - override /parts: [lwf]

strategy:
  _target_: mindgap.training.strategies.LwF

tune:
  space:
    parts.lwf.strength: around(10)  # The values that `mindgap tune` tries.
