"""Reading data sets, and cutting them into sequences of tasks.

Data pass through three forms:

1. `sources` reads a data set into a `Dataset`, which is one pool of labelled examples. It uses `readers` for the
   built-in sets and `.npz` files, and `listing` and `images` for the user's image files.
2. `tasks` cuts the `Dataset` into a `TaskSequence`, in which each task has the indices of its training examples and
   of its test examples.
3. `examples` serves one split of a `TaskSequence` as tensors, a batch at a time.

Only the last needs torch, so a mistake in the data is reported without waiting for torch to load.
"""
