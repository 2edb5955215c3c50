# @package _global_
# Replay that predicts the nearest class mean in place of using the head.

defaults:
  - override /stream: replay
  - override /readouts: [ncm]

strategy:
  _target_: mindgap.training.strategies.NCM
