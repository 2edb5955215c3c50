"""Evaluating a user's model on the user's own test sets."""
