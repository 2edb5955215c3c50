_target_: mindgap.models.networks.ResNet18
width: ${oc.select:benchmark.resnet_width,20}
