"""`mindgap repair`. `search` finds the weights for any kind of model, and `runs` repairs mindgap's own updates.

Hugging Face models are repaired by `deploy/huggingface/repair.py`, with the same search.
"""
