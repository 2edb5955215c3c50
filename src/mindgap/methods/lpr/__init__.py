"""Layerwise Proximal Replay: the optimizer hook, its matrices, and the parts that use it."""
