"""Compute the metrics of the stability gap from accuracies that another program has logged."""

from pathlib import Path

import mindgap

# These accuracies are made up. Training switches to task 2 after step 100, and task 1 briefly drops from 95% to 71%.
LOG = """\
step,task_1,task_2
100,95,
101,71,30
110,90,62
150,94.5,88
200,94,93
"""
Path("log.csv").write_text(LOG)

metrics = mindgap.metrics_from_csv("log.csv", switches=[100])
print(f"worst drop {metrics['worst_drop']}, safe again after {metrics['safe_after'][0]} steps")
