# @package _global_
# Trains on the current task alone, with nothing to prevent forgetting.

defaults:
  - override /stream: current

strategy:
  _target_: mindgap.training.strategies.Finetune
