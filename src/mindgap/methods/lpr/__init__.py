"""Layerwise Proximal Replay, with two matrices: the papers' dense one, and the protections' low-rank one."""
