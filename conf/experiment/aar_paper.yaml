# @package _global_
# The AAR paper's two tables. With only one of the data sets, add benchmark=cifar100, say.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_paper
  baseline: ncm
  variants:
    - strategy=ncm
    - strategy=ace
    - strategy=angular scale=5
    - strategy=aar s_min=2 s_max=5  # the scales come from aar_cifar_scales
data:
  allow_sample: false
eval:
  search: false
hydra:
  sweeper:
    params:
      benchmark: cifar100,mini_imagenet,clrs
      seed: range(3)
