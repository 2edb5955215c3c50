"""Reading what `mindgap compare` is given: tables of predictions and labels, or the logs of lm-evaluation-harness.

Nothing here guesses. A column is used only if the user named it, or if the table can be read in no other way.
"""
