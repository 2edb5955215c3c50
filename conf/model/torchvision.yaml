# model=torchvision/NAME is short for model=torchvision model.name=NAME.
_target_: mindgap.models.adopted.from_torchvision
name: ???
pretrained: true
# Each of these is by default what `init` states, or else what the library's own transform has.
input_size: null  # a side, or [height,width]
crop: null  # the image is scaled to input_size / crop, and its centre is kept
crop_mode: null  # center, squash or border. crop_mode=squash with crop=1 keeps the whole image.
interpolation: null  # such as bilinear or bicubic
mean: null  # for each channel of 0..1 images
std: null
