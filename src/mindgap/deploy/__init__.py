"""Keeping a deployed model up to date: `update`, `check` and `export`."""
