# Any classifier of torchvision, chosen as `model=torchvision/NAME`. `+model.key=value` passes an argument to
# `torchvision.models.get_model`. Where a key is `null`, the value comes from the checkpoint in `init`, or else from the
# library's own transform.

_target_: mindgap.models.adopted.from_torchvision
name: ???  # The model's name in torchvision, such as `mobilenet_v3_small`.
pretrained: true  # Whether to load the library's pretrained weights.
input_size: null  # The side of the images that the model gets, or `[height,width]`. A ViT is built for that size.
# The image is scaled to `input_size / crop`, and its centre is kept. Resize(256) with CenterCrop(224) is 0.875.
crop: null
# `center` scales the shorter side. `border` scales the longer one, and pads with the mean colour. `squash` scales both,
# so with `crop=1` it keeps the whole image. `stretch` first decodes all files to one size.
crop_mode: null
interpolation: null  # How images are scaled: `nearest`, `bilinear`, `bicubic`, `box`, `hamming` or `lanczos`.
mean: null  # The mean that is subtracted from each channel of images in 0..1.
std: null  # The standard deviation by which each channel is then divided.
