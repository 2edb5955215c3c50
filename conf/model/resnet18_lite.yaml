# The full width on images of half the size, with a strided stem: a sixteenth of the arithmetic.
_target_: mindgap.models.networks.ResNet18
width: 64
downscale: 2
stem_stride: 2
