# model=torchvision/NAME is short for model=torchvision model.name=NAME.
_target_: mindgap.models.adopted.from_torchvision
name: ???
pretrained: true
input_size: null  # default: what the model expects
