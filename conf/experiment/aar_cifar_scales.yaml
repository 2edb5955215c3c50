# @package _global_
# The scales of `angular` and `aar` for the paper's protocol: its first 3 tasks, on validation rows, with a seed of their own.
sweep:
  name: aar_cifar_scales
  baseline: ncm
  variants:
    - strategy=angular scale=10
    - strategy=aar s_min=10 s_max=20
    - strategy=angular scale=5
    - strategy=aar s_min=5 s_max=10
    - strategy=aar s_min=2 s_max=5
    - strategy=ncm  # for comparison
tasks: 3
precision: bf16-mixed  # on a CPU without native bf16, add precision=32-true
data:
  validation: 0.1
eval:
  search: false
hydra:
  sweeper:
    params:
      benchmark: cifar100
      seed: 100
