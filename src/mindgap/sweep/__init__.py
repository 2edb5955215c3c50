"""Planning and launching a grid of runs."""
