# @package _global_
# The whole flow in a few minutes, on any data.
sweep:
  name: quick
steps: 100
eval:
  every: 20
hydra:
  sweeper:
    params:
      seed: range(3)
      lr: 0.1,0.5
      strategy: joint,lpr
      omega: 0.01,0.1
