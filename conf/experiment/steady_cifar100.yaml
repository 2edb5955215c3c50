# @package _global_
# `steady` on the AAR paper's 20 tasks, memory and batches, but with a narrow network and 10 epochs a task.
sweep:
  name: steady_cifar100
  baseline: steady
steps: 500
model:
  width: 20
hydra:
  sweeper:
    params:
      benchmark: cifar100
      strategy: steady
      seed: range(2)
