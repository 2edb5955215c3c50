# @package _global_
# The baseline DER++, which replays stored outputs and labels.

defaults:
  - override /stream: current
  - override /parts: [derpp]

strategy:
  _target_: mindgap.training.strategies.DERPlusPlus

tune:
  space:
    parts.derpp.alpha: around(10)  # The values that `mindgap tune` tries.
    parts.derpp.beta: around(10)  # The values that `mindgap tune` tries.
