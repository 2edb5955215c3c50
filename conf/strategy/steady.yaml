# @package _global_
# mindgap's own method, which combines replay, LPR, a learning-rate schedule and averaged weights. Its recipe adapts
# those choices to the model and the benchmark.

defaults:
  - override /stream: replay
  - override /loss: smoothed
  - override /precondition: lpr_adaptive
  - override /schedule: warmup_cooldown
  - override /readouts: [ema]

strategy:
  _target_: mindgap.training.strategies.Steady

recipe: auto  # `scratch`, `trained`, `single_pass`, or `auto` to pick one of them by the model and the benchmark.

tune:
  space:
    omega: around(30)  # The values that `mindgap tune` tries.
