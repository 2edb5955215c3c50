# @package _global_
# The scales of `angular` and `aar` for Split MNIST, scored on validation rows and on seeds that no other sweep uses.
sweep:
  name: aar_scales
  baseline: angular scale=10
  variants:
    - strategy=angular scale=1
    - strategy=angular scale=2
    - strategy=angular scale=4
    - strategy=angular scale=10
    - strategy=aar s_min=1 s_max=2
    - strategy=aar s_min=2 s_max=4
    - strategy=aar s_min=4 s_max=8
    - strategy=aar s_min=10 s_max=20
data:
  allow_sample: false
  validation: 0.1
eval:
  search: false
hydra:
  sweeper:
    params:
      benchmark: split_mnist
      seed: range(100,103)
