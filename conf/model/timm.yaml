# model=timm/NAME is short for model=timm model.name=NAME.
_target_: mindgap.models.adopted.from_timm
name: ???
pretrained: true
input_size: null  # default: what the model expects
mean: null  # for each channel of 0..1 images; default: the library's
std: null
crop: null  # the share of each side to keep, about the centre; default: all
