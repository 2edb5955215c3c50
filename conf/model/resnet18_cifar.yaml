# A narrow ResNet-18, with the channel statistics that `benchmark=cifar100_online` prescribes.

_target_: mindgap.models.networks.ResNet18
width: 20  # The number of channels in the first stage.
mean: [0.5071, 0.4865, 0.4409]  # The mean that is subtracted from each channel of images in 0..1.
std: [0.2009, 0.1984, 0.2023]  # The standard deviation by which each channel is then divided.
