# A ResNet-18 for small images, with a 3 × 3 stem and no pooling after it.

_target_: mindgap.models.networks.ResNet18
# The number of channels in the first stage. It is 64 on `cifar100`, `mini_imagenet` and `clrs`, and otherwise 20.
width: ${oc.select:benchmark.resnet_width,20}
