# @package _global_
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
