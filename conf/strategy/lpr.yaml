# @package _global_
# Joint training with Layerwise Proximal Replay, as the text of the thesis describes it.

defaults:
  - override /stream: joint
  - override /precondition: lpr

strategy:
  _target_: mindgap.training.strategies.LPRStrategy

tune:
  space:
    omega: around(100)  # The values that `mindgap tune` tries.
