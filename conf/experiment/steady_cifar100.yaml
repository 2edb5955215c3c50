# @package _global_
# `steady` on the AAR paper's 20 tasks, memory and batches, but with a narrow network and 10 epochs a task.
sweep:
  name: steady_cifar100
  baseline: steady
  variants:
    - strategy=steady recipe=single_pass schedule=warmup_cooldown  # chosen on validation examples of 4 tasks
steps: 500
precision: bf16-mixed  # on a CPU without native bf16, add precision=32-true
model:
  width: 20
hydra:
  sweeper:
    params:
      benchmark: cifar100
      seed: range(2)
