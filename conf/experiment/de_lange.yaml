# @package _global_
# The Split-MNIST of De Lange et al. (2023) with every strategy, live and averaged.
defaults:
  - override /benchmark: split_mnist
  - override /optimizer: momentum
  - override /memory: finished

sweep:
  name: de_lange
  baseline: er
  variants:
    - strategy=ncm readouts=[ncm,ema_ncm,ema] readouts.ncm.normalize=false readouts.ema_ncm.normalize=false  # its head is that of `er`
    - strategy=steady
    - strategy=finetune readouts=[head,ema]
    - strategy=joint readouts=[head,ema]
    - strategy=lpr readouts=[head,ema]
    - strategy=lpr_online readouts=[head,ema]
    - strategy=ace readouts=[head,ema] memory=balanced  # only replayed rows of a new class can raise it
    - strategy=angular readouts=[head,ema] scale=10 class_weight_length=null
    - strategy=aar readouts=[head,ema] s_min=10 s_max=20 class_weight_length=null
    - strategy=derpp readouts=[head,ema]
    - strategy=agem readouts=[head,ema]
    - strategy=gem readouts=[head,ema]
    - strategy=mir readouts=[head,ema]
    - strategy=ewc readouts=[head,ema]
    - strategy=lwf readouts=[head,ema]
steps: [490, 470, 430, 470, 460]  # 10 epochs
batch_size: 256
replay_size: 256
memory_size: 2000
loss_weights: [0.3, 0.7]
lr: 0.01
data:
  allow_sample: false
eval:
  every: 1
  search: false
  rows: 1000
hydra:
  sweeper:
    params:
      seed: range(5)
