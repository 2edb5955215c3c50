# @package _global_
# The baseline DER++, which replays stored outputs and labels.

defaults:
  - override /stream: current
  - override /parts: [derpp]

strategy:
  _target_: mindgap.training.strategies.DERPlusPlus
