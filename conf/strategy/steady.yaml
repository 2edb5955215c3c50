# @package _global_
defaults:
  - override /stream: replay
  - override /loss: smoothed
  - override /precondition: lpr_adaptive
  - override /schedule: warmup_cooldown
  - override /readouts: [ema]

strategy:
  _target_: mindgap.training.strategies.Steady

recipe: auto  # a file in conf/recipes/, which changes the parts above; auto picks by the model and the benchmark
