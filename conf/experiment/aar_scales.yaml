# @package _global_
# What the AAR paper leaves open, for the MLP: on validation examples of Split-MNIST, with seeds of their own.
sweep:
  name: aar_scales
  baseline: er
  variants:
    - strategy=er
    - strategy=angular scale=3
    - strategy=angular scale=8
    - strategy=aar s_min=2 s_max=4
    - strategy=aar s_min=4 s_max=8
    - strategy=aar lr=0.1
    - strategy=aar class_weight_length=null
    - strategy=aar class_weight_length=10
data:
  allow_sample: false
  validation: 0.1
hydra:
  sweeper:
    params:
      benchmark: split_mnist
      seed: 100,101
