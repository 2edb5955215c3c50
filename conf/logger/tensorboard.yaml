# @package _global_
# Writes TensorBoard's event files, which needs `pip install tensorboard`.

logger:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard  # The logger's folder under the run's `logs/`.
  version: ""  # The subfolder. It is empty, so that a resumed run writes to the same folder.
  default_hp_metric: false  # Whether to log Lightning's placeholder metric `hp_metric`.
  purge_step: 0  # A resumed run logs every step again, and 0 hides the earlier copies.
