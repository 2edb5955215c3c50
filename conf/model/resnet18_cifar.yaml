# With the channel statistics that the single-pass protocol uses for CIFAR-100.
_target_: mindgap.models.networks.ResNet18
width: 20
mean: [0.5071, 0.4865, 0.4409]
std: [0.2009, 0.1984, 0.2023]
