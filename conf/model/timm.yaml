# model=timm/NAME is short for model=timm model.name=NAME.
_target_: mindgap.models.adopted.from_timm
name: ???
pretrained: true
input_size: null  # default: what the model expects
