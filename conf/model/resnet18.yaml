# A ResNet-18 for small images, with a 3 × 3 stem and no pooling after it.

_target_: mindgap.models.networks.ResNet18
# The number of channels in the first stage. It is 20 unless the benchmark sets `resnet_width`, as `cifar100` does.
width: ${oc.select:benchmark.resnet_width,20}
