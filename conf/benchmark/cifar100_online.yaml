# @package _global_
# CIFAR-100 in a single pass, to the protocol of Soutif-Cormerais et al. (2023), *Improving Online Continual Learning
# Performance and Stability with Temporal Ensembles*.

defaults:
  - override /model: resnet18_cifar
  - override /memory: balanced

benchmark:
  source: cifar100
  task_count: 20
  shuffle_classes: false
  cpu_hint: Most of that is evaluation, which eval.every=225 cuts to one evaluation a task.
steps: one_pass
batch_size: 32
replay_size: 32
memory_size: 2000
repeats: 3
augment: true
mask_unseen: true
one_mean: true
data:
  validation: 0.05
eval:
  every: ${repeats}  # This evaluates after every incoming batch.
  dense: 0
  search: false
  final_test: true
