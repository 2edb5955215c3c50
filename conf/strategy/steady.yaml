# @package _global_
defaults:
  - override /stream: replay
  - override /loss: smoothed
  - override /precondition: lpr_adaptive
  - override /schedule: warmup_cooldown
  - override /readouts: [ema]

strategy:
  _target_: mindgap.training.strategies.Steady

# For some kinds of benchmark. Later entries win, and what the user sets wins over all.
# config/resolve.py defines `recipe` and the other facts that are no settings.
presets:
  - when: {recipe: [trained], given.smoothing: [null]}  # smoothing would move a model that was trained without it
    use: [loss=ce]
  - when: {benchmark.cut: [rotation, permutation, random]}
    use: [stream=joint]
  - when: {benchmark.cut: [class, auto], init: [null]}  # a loaded model keeps its linear head
    use: [loss=balanced]
  - when: {init_head: [cosine]}  # and a run that goes on keeps its cosine one
    use: [loss=balanced]
  - when: {choices.model: [mlp]}  # an image gives a convolution many rows of Z, and a linear layer only one
    use: [precondition.rows=1000]
  - when: {choices.model: [mlp], benchmark.cut: [rotation, permutation, random], choices.optimizer: [sgd], recipe: [classic]}
    use: [lr=1, omega=10]
  - when: {recipe: [single_pass]}
    use: [stream=replay, optimizer=muon, precondition=none, schedule=constant, average_decay=0.99]
  - when: {recipe: [trained]}
    use: [stream=replay, precondition=none, protect=all, average_decay=auto]
  - when: {recipe: [trained], adam: [true]}
    use: [optimizer=adamw, lr=0.0004]
  # Small networks, and a head on its own, need longer steps.
  - when: {recipe: [trained], choices.model: [mlp, resnet18, resnet18_cifar, auto], adam: [true]}
    use: [lr=0.002]
  - when: {recipe: [trained], freeze: [true], adam: [true]}
    use: [lr=0.02]
