"""The run folder: its files, their formats, and a run's identity."""
