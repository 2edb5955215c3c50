"""Run `mindgap train ...` as `python -m src.train ...` in a checkout, without installing the package."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    source_folder = str(Path(__file__).resolve().parent)
    sys.path.insert(0, source_folder)
    # Sweep workers and Slurm jobs are new interpreters, and have to find the package too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source_folder, os.environ.get("PYTHONPATH")]))

    from mindgap.cli.main import main

    main(["train", *sys.argv[1:]])
