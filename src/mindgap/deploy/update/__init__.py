"""`mindgap update`: train a finished model on one more task."""
