"""Measuring and closing the stability gap in a user's own training loop."""
