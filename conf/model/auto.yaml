# ResNet-18 for images, the MLP for feature vectors.
_target_: mindgap.models.networks.default_backbone
