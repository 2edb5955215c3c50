# @package _global_
warmup: 0.1  # shares of each task
cooldown: 0.3
schedule:
  _target_: mindgap.methods.schedules.WarmupCooldown
  warmup: ${warmup}
  cooldown: ${cooldown}
