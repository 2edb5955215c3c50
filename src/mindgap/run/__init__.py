"""From settings to objects to one folder, and back by `load`; and sweeps of such runs."""
