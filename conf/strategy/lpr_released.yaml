# @package _global_
# Joint training with Layerwise Proximal Replay, as in the released code of the thesis.

defaults:
  - override /stream: joint
  - override /precondition: lpr_released

strategy:
  _target_: mindgap.training.strategies.LPRReleased

tune:
  space:
    omega: around(100)  # The values that `mindgap tune` tries.
