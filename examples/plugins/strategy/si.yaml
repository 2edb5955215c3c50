# @package _global_
# A name of its own, and so a colour of its own in reports.
defaults:
  - finetune
  - override /parts: [synaptic]
