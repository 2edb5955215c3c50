# @package _global_
# The remote-sensing images of CLRS in 5 tasks of 5 classes, as in the AAR paper. You have to supply the files.

defaults:
  - override /model: resnet18

benchmark:
  source: clrs
  task_count: 5
  resnet_width: 64  # This is the default of `model.width`.
  cpu_hint: benchmark=cifar100_lite is sized for a CPU.
steps: 2250
eval:
  every: 250
batch_size: 50
replay_size: 50
memory_size: 2000
augment: true
