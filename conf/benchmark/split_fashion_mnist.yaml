# @package _global_
# Fashion-MNIST in 5 tasks of 2 classes, in order, with the sizes of `split_mnist`.

benchmark:
  source: fashion_mnist
  task_count: 5
  shuffle_classes: false
steps: 500
batch_size: 50
replay_size: 50
memory_size: 500
