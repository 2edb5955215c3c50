# Later entries win: the parts', the benchmark's, the strategy's, a named sweep's, the command line's.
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

lr: 0.1
seed: 0
steps: ???  # updates per task: a number, a list, or one_pass over its rows
tasks: null  # use only the first N tasks
batch_size: ???
replay_size: ???
memory_size: ???
repeats: 1  # updates per incoming batch
drop_last: null  # true leaves out a task's last short batch in one pass, as epochs always do
augment: false  # random crop and flip
mask_unseen: false  # leave classes of later tasks out of the loss and the prediction
one_mean: false  # one mean loss over incoming and replayed rows, not the sum of two
loss_weights: null  # of the incoming and the replayed half of the loss, such as [0.3,0.7]
reset_optimizer: false  # clear momentum at each switch

freeze: false  # train the head only
init: null  # a checkpoint or run folder to start from
init_classes: null  # the names of its head's rows: a list, a text file with one a line, or `sorted`
init_weights: null  # which of a checkpoint's sets of weights, such as state_dict; default: the averaged (EMA) ones

benchmark:
  source: ???  # mnist, cifar100, mini_imagenet, clrs or folder
  cut: class  # class, rotation, permutation, random, given or auto
  task_count: null
  angles: [0, 60, 120, 180]
  shuffle_classes: true
  order: null  # with the data's own task labels: which tasks, in which order

eval:
  every: 50
  dense: null  # also at each of this many steps after a switch, or at those of a list; default: 10, or 20 with no search
  search: null  # and wherever an earlier task reaches a new low; default: true, unless you set dense
  search_budget: 1  # the most work that the search may add, as a multiple of training's; null for no limit
  rows: null  # score only so many test rows of each task, the same in every run
  final_test: false  # with data.validation: also score the test rows, once, at the end

data:
  root: null  # default: $MINDGAP_DATA, else the user's cache folder
  path: null
  columns: null  # a list's headings, where they are unusual: {path:id,label:breed}
  split: null  # how test rows are held out: stable, or shuffled
  validation: 0  # this share of the training rows is scored in place of the test rows
  test_share: 0.2  # for data that have no split of their own
  unseen: false  # true says that the loaded model was trained on none of these rows
  image_size: null  # the side that image files are decoded to
  allow_sample: true

accelerator: auto
device: null  # the number of a CUDA device
precision: 32-true
compile: false  # torch.compile for the training step
threads: null
checkpoint_seconds: 60
max_time: null  # stop with a checkpoint after so long: seconds, 90min or 2:30:00

logger: wandb
wandb:
  project: null  # default: W&B's own setting, else mindgap
  entity: null
  group: null  # a sweep's jobs get its folder's name

sweep:
  name: sweep
  baseline: null  # for the report's tests
  variants: []  # a named sweep's cases that form no grid, each a line of overrides

hydra:
  run:
    dir: outputs/${run_name:}
  sweep:
    dir: multirun/${sweep.name}
    subdir: ${run_name:}
  sweeper:
    params: {}  # with null, OmegaConf fails on +hydra.sweeper.params={...}
  job:
    name: mindgap
    chdir: false
