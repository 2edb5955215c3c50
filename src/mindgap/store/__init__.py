"""The run folder on disk: its files, their formats, and what identifies a run."""
