_target_: mindgap.models.networks.ResNet18
width: 20
