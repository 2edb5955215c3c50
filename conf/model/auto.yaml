# A ResNet-18 for images, and the MLP for feature vectors.

_target_: mindgap.models.networks.default_backbone
