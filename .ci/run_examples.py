"""Run each Python script in the current folder as a process of its own, and stop at the first that fails.

The processes are forked after the slow libraries have been imported, which would otherwise take most of the time.
"""

import importlib
import multiprocessing
import runpy
import sys
from pathlib import Path

for library in ("lightning", "torch._dynamo", "torchvision", "transformers.trainer", "trl.trainer.sft_trainer"):
    importlib.import_module(library)

sys.path[0] = str(Path.cwd())
for script in sorted(Path.cwd().glob("*.py")):
    sys.argv = [str(script)]
    process = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=(str(script), None, "__main__"))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{script.name} failed with the exit code {process.exitcode}.")
