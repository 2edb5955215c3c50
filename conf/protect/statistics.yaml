# Keeps BatchNorm's running statistics as they were deployed.

frozen_statistics: true  # Whether the statistics are frozen.
