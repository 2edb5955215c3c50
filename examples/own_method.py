"""A part, a loss, a read-out and a probe from plugins/, in a sweep with its report."""

import subprocess
from pathlib import Path

plugins = ["--config-dir", str(Path(__file__).parent / "plugins")]
grid = ["strategy=er", "loss=ce,focal", "parts=none,synaptic", "readouts=[head,neighbour]", "probes=distance"]
short = ["benchmark=split_mnist", "tasks=2", "steps=50", "logger=none"]
subprocess.run(["mindgap", "train", "-m", *plugins, *grid, *short], check=True)
