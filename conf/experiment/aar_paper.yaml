# @package _global_
# The AAR paper's two tables. With only one of the data sets, add benchmark=cifar100, say.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_paper
  baseline: er
  variants:
    - strategy=ncm
    - strategy=ace
    - strategy=angular
    - strategy=aar
eval:
  search_budget: null  # a limit would test some strategies more often than others
hydra:
  sweeper:
    params:
      benchmark: cifar100,mini_imagenet,clrs
      seed: range(3)
