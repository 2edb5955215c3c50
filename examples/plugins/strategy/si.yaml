# @package _global_
# `strategy=si` is plain fine-tuning plus the part `synaptic`. As a strategy, it gets its own name and colour in reports.
defaults:
  - finetune
  - override /parts: [synaptic]

# The values that `mindgap tune` tries, besides the learning rate.
tune:
  space:
    parts.synaptic.strength: around(10)
