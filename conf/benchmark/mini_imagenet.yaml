# @package _global_
# mini-ImageNet in 10 tasks of 10 classes, as in the AAR paper. You have to supply the files.

defaults:
  - override /model: resnet18

benchmark:
  source: mini_imagenet
  task_count: 10
  resnet_width: 64  # This is the default of `model.width`.
  cpu_hint: benchmark=cifar100_lite is sized for a CPU.
steps: 5000
eval:
  every: 250
batch_size: 50
replay_size: 50
memory_size: 2000
augment: true
