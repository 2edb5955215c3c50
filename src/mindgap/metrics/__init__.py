"""Metrics and statistics, computed from a run's recorded evaluations. Nothing here needs torch."""
