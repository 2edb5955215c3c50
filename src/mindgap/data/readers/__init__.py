"""Readers for data with a format of their own: the built-in data sets, and the user's `.npz` arrays."""
