# @package _global_
# The scales of `angular` and `aar` for the ResNet: on validation examples of `cifar100_lite`, with a seed of their own.
sweep:
  name: aar_cifar_scales
  baseline: angular scale=5
  variants:
    - strategy=angular scale=5
    - strategy=angular scale=10
    - strategy=angular scale=20
    - strategy=aar s_min=3 s_max=7
    - strategy=aar s_min=5 s_max=10
    - strategy=aar s_min=5 s_max=10 class_weight_length=3
precision: bf16-mixed  # on a CPU without native bf16, add precision=32-true
data:
  validation: 0.1
eval:
  every: 50
  dense: [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
hydra:
  sweeper:
    params:
      benchmark: cifar100_lite
      seed: 100
