# @package _global_
# `steady` beside the thesis's baseline and LPR, each at its best learning rate.
sweep:
  name: steady
  baseline: joint
  variants:
    - strategy=steady
    - strategy=joint lr=0.5
    - strategy=lpr lr=0.5 omega=0.01
data:
  allow_sample: false
eval:
  search_budget: null
hydra:
  sweeper:
    params:
      seed: range(5)
