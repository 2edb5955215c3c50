# @package _global_
# The AAR paper's two tables. With only one of the data sets, add benchmark=cifar100, say.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_paper
  baseline: ncm
data:
  allow_sample: false
eval:
  follow: false  # every run is looked at on the same steps
hydra:
  sweeper:
    params:
      benchmark: cifar100,mini_imagenet,clrs
      seed: range(3)
      strategy: ncm,ace,angular,aar
