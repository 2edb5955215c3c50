"""Data sets with formats of their own: the built-in ones, and arrays."""
