"""From settings to objects to one folder, and back by `load`."""
