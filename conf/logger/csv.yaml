# @package _global_
# Writes `metrics.csv` and `hparams.yaml` with Lightning's CSV logger.

logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv  # The logger's folder under the run's `logs/`.
