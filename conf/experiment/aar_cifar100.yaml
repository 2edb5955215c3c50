# @package _global_
# The AAR paper's protocol on CIFAR-100, sized for CPUs: one seed, and hours for each run.
# `ncm` trains as `er` does and records its head too, so one run gives both rows.
sweep:
  name: aar_cifar100
  baseline: ncm
  variants:
    - strategy=ncm
    - strategy=aar s_min=5 s_max=10  # these scales had the best wc_acc in aar_cifar_scales
    - strategy=angular scale=5
    - strategy=steady
    - strategy=ace
precision: bf16-mixed  # on a CPU without native bf16, add precision=32-true
eval:
  follow: false  # every run is looked at on the same steps
hydra:
  sweeper:
    params:
      benchmark: cifar100
      seed: 0
