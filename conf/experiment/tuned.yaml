# @package _global_
# Seven methods on Split-MNIST and Split-Fashion-MNIST, all with the same budget. Run it with `mindgap tune`.
sweep:
  name: tuned
  baseline: er
data:
  allow_sample: false
eval:
  search_budget: null  # a limit would test some strategies more often than others
hydra:
  sweeper:
    params:
      benchmark: split_mnist,split_fashion_mnist
      strategy: er,ace,derpp,lpr_online,aar,icarl,steady
      seed: range(3)
