"""The Lightning callbacks that evaluate, checkpoint and log a run."""
