# @package _global_
# Experience replay, which adds examples from a small memory to each batch.

defaults:
  - override /stream: replay

strategy:
  _target_: mindgap.training.strategies.ER
