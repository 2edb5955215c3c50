"""The release gate, which decides whether a new model is fit to replace an old one.

Whatever is compared, the path is the same:

1. `runs.py`, `compare.py` or `deploy/huggingface/` builds one table with a row for each test example (`table.py`).
2. `evidence.py` computes the statistics of that table.
3. `judge`, in `judgement.py`, tests them against the limits, and looks for gaps in the evidence.
4. `pages.py` shows the verdict, and `verdict_files.py` stores it.
"""
