# @package _global_
# `steady` without one part at a time, and at other learning rates. Its live network is the case without averaging.
sweep:
  name: steady_ablation
  baseline: steady lr=1
  variants:
    - lr=1
    - lr=3
    - lr=0.333
    - precondition=none lr=0.5  # the simple control, at the baseline's best learning rate
    - loss=ce
    - schedule=constant
    - max_step=null lr=3
data:
  allow_sample: false
eval:
  search: false
hydra:
  sweeper:
    params:
      seed: range(5)
      strategy: steady
