"""Read accuracy curves from CSV files that other tools logged, such as Lightning, W&B or TensorBoard.

`columns` works out what a file's columns mean, `scores` reads their numbers, `switches` finds which task was being
trained at each step, and `curves` puts those together.
"""
