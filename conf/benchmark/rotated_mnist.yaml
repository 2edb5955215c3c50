# @package _global_
# All ten MNIST digits, rotated by 0°, 60°, 120° and 180° in turn, as in the LPR thesis.

benchmark:
  source: mnist
  cut: rotation
steps: [500, 750, 1000, 1250]
batch_size: 256
replay_size: 256
memory_size: 2000
