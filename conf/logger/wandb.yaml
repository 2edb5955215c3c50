# @package _global_
# Logs to Weights & Biases: online if you are logged in, and otherwise to the run's folder. Updates and runs on your own
# data stay offline unless you give `logger=wandb` yourself.

logger: wandb
