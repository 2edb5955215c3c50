"""Measuring and closing the gap in someone else's training loop."""
