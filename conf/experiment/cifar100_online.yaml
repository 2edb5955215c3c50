# @package _global_
# Single-pass CIFAR-100. `er` records its averaged weights too, so one run gives both published rows.
sweep:
  name: cifar100_online
  baseline: er
  variants:
    - strategy=er readouts=[head,ema] average_decay=0.99 seed=0
    - strategy=steady seed=0
    - strategy=steady seed=1 precision=32-true eval.every=45  # a fifteenth of the protocol's evaluations
    - strategy=steady seed=2 precision=32-true eval.every=45
    - strategy=lpr_online seed=0
    - strategy=aar s_min=10 s_max=20 seed=0
precision: bf16-mixed  # on a CPU without native bf16, add precision=32-true
hydra:
  sweeper:
    params:
      benchmark: cifar100_online
