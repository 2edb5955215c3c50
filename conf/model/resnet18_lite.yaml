# A ResNet-18 of full width that needs a sixteenth of the arithmetic, because it shrinks the images.

_target_: mindgap.models.networks.ResNet18
width: 64  # The number of channels in the first stage.
downscale: 2  # The factor by which images are averaged down, after any augmentation.
stem_stride: 2  # The stride of the first convolution.
