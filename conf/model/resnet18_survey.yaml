# Like `resnet18_cifar`, with the channel statistics that `benchmark=cifar100_survey` prescribes.

defaults:
  - resnet18_cifar
  - _self_

std: [0.2673, 0.2564, 0.2762]  # The standard deviation by which each channel is divided.
