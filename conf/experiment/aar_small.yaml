# @package _global_
# The AAR paper's strategies and the original LPR, sized for a CPU. The network is narrow, so its gap is small.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_small
  baseline: ncm
  variants:
    - strategy=ncm
    - strategy=ace
    - strategy=angular readouts=[head,ema]
    - strategy=aar
    - strategy=lpr_online
data:
  allow_sample: false
hydra:
  sweeper:
    params:
      benchmark: cifar100_small
      seed: range(3)
