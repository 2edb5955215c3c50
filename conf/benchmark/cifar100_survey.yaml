# @package _global_
# CIFAR-100 in a single pass, to the protocol of the survey by Soutif-Cormerais et al. (2023), *A Comprehensive
# Empirical Evaluation on Online Continual Learning*.

defaults:
  - override /model: resnet18_survey
  - override /memory: balanced

benchmark:
  source: cifar100
  task_count: 20
  cpu_hint: Most of that is evaluation, which eval.every=711 cuts to one evaluation a task.
steps: one_pass
drop_last: true
batch_size: 10
replay_size: 10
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
