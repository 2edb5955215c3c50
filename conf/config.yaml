# The default settings. docs/reference/settings.md describes each one, under the `##` headings of this file.
# `???` marks a value that the benchmark supplies.

# Later entries of this list win over earlier ones, and the command line wins over all.
defaults:
  - _self_
  - model: mlp
  - optimizer: sgd
  - stream: current
  - memory: reservoir
  - loss: ce
  - precondition: none
  - protect: none
  - parts: none
  - schedule: constant
  - readouts: [head]
  - probes: none
  - benchmark: rotated_mnist
  - strategy: joint
  - experiment: null
  - logger: null
  - override hydra/launcher: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

## Training
lr: 0.1
seed: 0
steps: ???
epochs: null
tasks: null
batch_size: ???
replay_size: ???
memory_size: ???
repeats: 1
drop_last: null
augment: false
mask_unseen: false
one_mean: false
loss_weights: null
reset_optimizer: false

## The model to start from
freeze: false
init: null
init_classes: null
init_weights: null

## Tasks
benchmark:
  source: ???
  cut: class
  task_count: null
  angles: [0, 60, 120, 180]
  shuffle_classes: true
  class_order: null
  task_sizes: null
  blur: null
  fade: null
  order: null

## Evaluation
eval:
  every: 50
  dense: null
  search: null
  search_budget: 1
  rows: null
  final_test: false

## Data
data:
  root: null
  path: null
  columns: null
  split: null
  validation: 0
  test_share: 0.2
  unseen: false
  image_size: null
  allow_sample: true

## Hardware and time limits
accelerator: auto
device: null
precision: 32-true
compile: false
threads: null
checkpoint_seconds: 60
max_time: null

## Logging
logger: wandb
wandb:
  project: null
  entity: null
  group: null

## Sweeps
sweep:
  name: sweep
  baseline: null
  variants: []

## Tuning
tune:
  trials: 20
  metric: wc_acc
  seed: 1000
  space:
    lr: around(30)  # The learning rates to try. `around(F)` runs from the default divided by F to the default times F.

## Hydra
hydra:
  run:
    dir: outputs/${run_name:}  # The folder of a single run. By default it is named from the run's settings.
  sweep:
    dir: multirun/${sweep.name}  # The folder of a sweep.
    subdir: ${run_name:}  # The folder of each job, inside the sweep's folder.
  sweeper:
    # It is {} because with null, OmegaConf fails on +hydra.sweeper.params={...}.
    params: {}  # The grid of a named sweep: comma-separated values for each key.
  job:
    name: mindgap  # The job's name, which also names the log file of `hydra/job_logging=default`.
    chdir: false  # Whether a job runs with its own folder as the working directory.
