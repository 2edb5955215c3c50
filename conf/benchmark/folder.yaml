# @package _global_
# Your own images or feature vectors, from `data.path`.

defaults:
  - override /model: auto

benchmark:
  source: folder
  cut: auto
lr: 0.03
steps: 200
batch_size: 32
replay_size: 32
memory_size: 500
eval:
  every: 25
  dense: 10
