# @package _global_
# The first 4 tasks of `cifar100`, with few steps and a narrow network, for quick trials on a CPU.

defaults:
  - override /model: resnet18

benchmark:
  source: cifar100
  task_count: 20
tasks: 4
steps: 200
eval:
  dense: 10
batch_size: 50
replay_size: 50
memory_size: 400
augment: true
