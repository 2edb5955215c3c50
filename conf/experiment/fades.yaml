# @package _global_
# Whether a gradual switch removes the gap: Split-MNIST with fades of several lengths.
sweep:
  name: fades
  baseline: er
data:
  allow_sample: false
eval:
  search_budget: null  # a limit would test some strategies more often than others
hydra:
  sweeper:
    params:
      benchmark: split_mnist
      strategy: er,lpr_online,steady
      benchmark.fade: 0,10,30,100,400
      seed: range(3)
