"""The release gate, which decides whether an updated model is fit to serve.

`runs.py`, `compare.py` and `repair.py` implement the commands `mindgap check`, `compare` and `repair`. Each collects
statistics (`evidence.py`), tests them against limits (`limits.py`), and returns a verdict (`judgement.py`), which
`pages.py` shows to the user.
"""
