# @package _global_
# CIFAR-10 in 5 tasks of 2 classes, in order, for 50 epochs each, as in Buzzega et al. (2020).

defaults:
  - override /model: resnet18

benchmark:
  source: cifar10
  task_count: 5
  shuffle_classes: false
  resnet_width: 64  # This is the default of `model.width`.
  cpu_hint: model.width=20 epochs=1 is sized for a CPU.
steps: null
epochs: 50
eval:
  every: 500
batch_size: 32
replay_size: 32
memory_size: 500
augment: true
