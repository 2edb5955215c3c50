"""Curves from accuracies that were logged elsewhere."""
