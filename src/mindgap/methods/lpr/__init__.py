"""Layerwise Proximal Replay, with two matrices: a dense one on the gradient, and a low-rank one on the update."""
