# @package _global_
# The AAR paper's protocol on CIFAR-100, sized for CPUs: one seed, and hours for each run.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
# `aar` also records its class means, which does not change its training.
sweep:
  name: aar_cifar100
  baseline: ncm
  variants:
    - strategy=ncm
    - strategy=angular scale=5
    - strategy=aar s_min=2 s_max=5 readouts=[head,ncm]  # the scales come from aar_cifar_scales
eval:
  every: 1250
  dense: 12
  search: false
hydra:
  sweeper:
    params:
      benchmark: cifar100
      seed: 0
