"""The components of a strategy, in plain PyTorch: streams, memories, losses, LPR, protections and read-outs.

A training example is identified by its index in the training set. The public API and the settings call such indices
`rows`, as in `Batch.rows`. The *memory* is the small set of old examples that is kept for replay.
"""
