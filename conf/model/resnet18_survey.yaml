# With the channel statistics that the survey's protocol uses for CIFAR-100.
defaults:
  - resnet18_cifar
  - _self_

std: [0.2673, 0.2564, 0.2762]
