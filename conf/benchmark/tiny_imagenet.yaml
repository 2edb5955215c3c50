# @package _global_
# Tiny ImageNet in 10 tasks of 20 classes, in order, for 100 epochs each, as in Buzzega et al. (2020). You have to
# supply the files.

defaults:
  - override /model: resnet18

benchmark:
  source: tiny_imagenet
  task_count: 10
  shuffle_classes: false
  resnet_width: 64  # This is the default of `model.width`.
  cpu_hint: model.width=20 epochs=1 is sized for a CPU.
steps: null
epochs: 100
eval:
  every: 1000
batch_size: 32
replay_size: 32
memory_size: 500
augment: true
