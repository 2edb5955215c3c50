# @package _global_
# The first 6 tasks of `cifar100`, cut down for a laptop. The network keeps its full width, which the gap depends on.

defaults:
  - override /model: resnet18_lite

benchmark:
  source: cifar100
  task_count: 20
  resnet_width: 64  # This is the default of `model.width`.
tasks: 6
steps: 600
eval:
  every: 100
batch_size: 50
replay_size: 50
memory_size: 600
augment: true
