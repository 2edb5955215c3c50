# @package _global_
# Replay with the original online Layerwise Proximal Replay.

defaults:
  - override /stream: replay
  - override /precondition: lpr_online

strategy:
  _target_: mindgap.training.strategies.LPROnline

tune:
  space:
    omega0: around(30)  # The values that `mindgap tune` tries.
