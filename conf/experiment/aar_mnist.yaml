# @package _global_
# The AAR paper's strategies on Split-MNIST, each with its defaults.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_mnist
  baseline: er lr=0.1
  variants:
    - strategy=ncm
    - strategy=ace
    - strategy=angular
    - strategy=aar
    - strategy=er lr=0.01  # at the rate that `angular` and `aar` choose
data:
  allow_sample: false
eval:
  search_budget: null
hydra:
  sweeper:
    params:
      benchmark: split_mnist
      seed: range(5)
