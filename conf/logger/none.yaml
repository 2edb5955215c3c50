# @package _global_
# Logs nothing beyond the files in the run's folder.

logger: none
