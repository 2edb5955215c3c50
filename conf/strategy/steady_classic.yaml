# @package _global_
# `steady` without its recipes for trained models and for a single pass.
defaults:
  - override /stream: replay
  - override /loss: smoothed
  - override /precondition: lpr_adaptive
  - override /schedule: warmup_cooldown
  - override /readouts: [ema]

strategy:
  _target_: mindgap.training.strategies.Steady

# For some kinds of benchmark. Later entries win, and what the user sets wins over all.
presets:
  - when: {benchmark.cut: [rotation, permutation, random]}
    use: [stream=joint]
  - when: {benchmark.cut: [class, auto], init: [null]}  # a loaded model keeps its linear head
    use: [loss=balanced]
  - when: {init_head: [cosine]}  # and a run that goes on keeps its cosine one
    use: [loss=balanced]
  - when: {choices.model: [mlp]}  # an image gives a convolution many rows of Z, and a linear layer only one
    use: [precondition.rows=1000]
  - when: {choices.model: [mlp], benchmark.cut: [rotation, permutation, random], choices.optimizer: [sgd]}
    use: [lr=1, omega=10]
