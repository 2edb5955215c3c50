# @package _global_
# The survey's single pass at its tuned rates, live and averaged, with fewer evaluations than the protocol has.
sweep:
  name: cifar100_survey
  baseline: er
  variants:
    - strategy=steady seed=0
    - strategy=er lr=0.06 readouts=[head,ema] average_decay=0.997 seed=0
    - strategy=steady seed=1
    - strategy=derpp lr=0.0135 parts.derpp.alpha=0 parts.derpp.beta=1.74 readouts=[head,ema] average_decay=0.997 seed=0
    # Its authors refresh every 30 updates, which takes over four hours of one core.
    - strategy=lpr_online refresh=150 readouts=[head,ema] average_decay=0.997 seed=0
eval:
  every: 30  # every tenth incoming batch
  dense: [3, 6, 9, 12, 15]  # and the first five after a switch
hydra:
  sweeper:
    params:
      benchmark: cifar100_survey
