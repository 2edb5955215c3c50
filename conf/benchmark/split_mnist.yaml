# @package _global_
# MNIST in 5 tasks of 2 digits, in order.

benchmark:
  source: mnist
  task_count: 5
  shuffle_classes: false
steps: 500
batch_size: 50
replay_size: 50
memory_size: 500
