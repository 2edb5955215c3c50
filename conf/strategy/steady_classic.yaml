# @package _global_
# The strategy `steady` with its recipe for untrained networks, whatever the model.

defaults:
  - steady
  - _self_

recipe: scratch  # The recipe that adapts the options to the benchmark.
