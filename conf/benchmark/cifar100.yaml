# @package _global_
# CIFAR-100 in 20 tasks of 5 classes, as in the AAR paper.

defaults:
  - override /model: resnet18

benchmark:
  source: cifar100
  task_count: 20
  resnet_width: 64  # This is the default of `model.width`.
  cpu_hint: benchmark=cifar100_lite is sized for a CPU.
steps: 2500
eval:
  every: 250
batch_size: 50
replay_size: 50
memory_size: 2000
augment: true
