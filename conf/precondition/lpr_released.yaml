# @package _global_
# LPR as in the released code of the thesis, which made its tables. It works only with the MLP.

defaults:
  - lpr
  - _self_

precondition:
  # Whether to follow that code: Z also holds examples of the task that starts, and a hidden layer's inputs are taken
  # before the ReLU.
  released: true
