# @package _global_
# Raises the learning rate linearly at the start of each task, and lowers it linearly at the end.

warmup: 0.1  # The fraction of each task over which it rises.
cooldown: 0.3  # The fraction of each task over which it decreases.
schedule:
  _target_: mindgap.methods.schedules.WarmupCooldown
  warmup: ${warmup}
  cooldown: ${cooldown}
