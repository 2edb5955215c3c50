"""The metrics of accuracies that were logged elsewhere. These ones are made up."""

from pathlib import Path

import mindgap

Path("log.csv").write_text("step,task_1,task_2\n100,95,\n101,71,30\n110,90,62\n150,94.5,88\n200,94,93\n")
metrics = mindgap.metrics_from_csv("log.csv", switches=[100])
print(f"worst drop {metrics['worst_drop']}, safe again after {metrics['safe_after'][0]} steps")
