# @package _global_
# Hage (2025): the baseline and the η × ω grid on Rotated MNIST.
sweep:
  name: thesis
  baseline: joint
data:
  allow_sample: false
eval:
  every: 250
  dense: 10
  search: false
hydra:
  sweeper:
    params:
      seed: range(5)
      lr: 0.01,0.1,0.5,1
      strategy: joint,lpr_released
      omega: 0.01,0.1,0.5,1,10
