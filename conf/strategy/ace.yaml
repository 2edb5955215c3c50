# @package _global_
# Replay with asymmetric cross-entropy (ER-ACE).

defaults:
  - override /stream: replay
  - override /loss: ace

strategy:
  _target_: mindgap.training.strategies.ACE
