"""Use the four plugins in plugins/ in a sweep: a loss, a part, a read-out and a probe. The sweep writes a report."""

import subprocess
from pathlib import Path

plugin_folder = Path(__file__).parent / "plugins"
settings = [
    "strategy=er",
    "loss=ce,focal",  # a comma means one run for each value, so this sweep has four runs
    "parts=none,synaptic",
    "readouts=[head,neighbour]",  # brackets mean both in the same run
    "probes=distance",
    # These keep the example short.
    "benchmark=split_mnist",
    "tasks=2",
    "steps=50",
    "logger=none",
]
subprocess.run(["mindgap", "train", "-m", "--config-dir", str(plugin_folder), *settings], check=True)
