# @package _global_
logger:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
  version: ""
  default_hp_metric: false
  purge_step: 0  # a resumed run logs every step again, which hides the earlier copies
