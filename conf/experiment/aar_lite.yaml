# @package _global_
# The AAR paper's CIFAR-100 comparison, on a protocol that is sized for a laptop.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_lite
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
      benchmark: cifar100_lite
      seed: range(3)
