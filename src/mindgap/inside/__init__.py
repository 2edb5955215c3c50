"""Looking inside one switch: what fell, which layers did it, and whether it had to."""
