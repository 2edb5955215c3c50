# @package _global_
# The baseline EWC, which penalises changes to the weights that mattered for earlier tasks.

defaults:
  - override /stream: current
  - override /parts: [ewc]

strategy:
  _target_: mindgap.training.strategies.EWC

tune:
  space:
    parts.ewc.strength: around(100)  # The values that `mindgap tune` tries.
