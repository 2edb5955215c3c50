# @package _global_
# Trains on all the data of all tasks so far, and still shows the stability gap.

defaults:
  - override /stream: joint

strategy:
  _target_: mindgap.training.strategies.Joint
