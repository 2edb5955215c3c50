"""Measure what fraction of a small `mindgap.train` call goes to configuration.

That is all the time outside `fit`, plus the time spent building the configured components.
"""

import contextlib
import io
import os
import tempfile
import time
from statistics import median
from types import ModuleType

import numpy as np

import mindgap
from mindgap.config import parts
from mindgap.run import fit

SMALL_RUN = "benchmark=folder data.path=examples.npz model=mlp model.hidden=[24,24] steps=12 logger=none threads=1"
STRATEGIES = ("er", "lpr", "aar", "steady")
SEED_COUNT = 4
seconds_in = {"fit": 0.0, "instantiate": 0.0}  # the CPU seconds of the current run, by timed function


def add_timer(module: ModuleType, function_name: str) -> None:
    """Replace a function of the module with one that also adds its CPU time to `seconds_in`."""
    function = getattr(module, function_name)

    def timed(*args, **kwargs):
        started = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds_in[function_name] += time.process_time() - started

    setattr(module, function_name, timed)


def time_run(strategy: str, seed: int) -> tuple[float, float]:
    """Return the CPU seconds of one run, and how many of them go to configuration."""
    seconds_in.update(fit=0.0, instantiate=0.0)
    started = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        mindgap.train([*SMALL_RUN.split(), f"strategy={strategy}", f"seed={seed}"])
    total = time.process_time() - started
    return total, total - seconds_in["fit"] + seconds_in["instantiate"]


def main() -> None:
    """Print the median times of each strategy's first run in this process, and of its later runs."""
    add_timer(fit, "fit")
    add_timer(parts, "instantiate")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.savez("examples.npz", x=np.random.default_rng(0).normal(size=(300, 6)), y=np.arange(300) % 4)
        time_run("finetune", 0)  # pays for the imports
        first_runs = [time_run(strategy, 0) for strategy in STRATEGIES]
        later_runs = [time_run(strategy, seed) for seed in range(1, SEED_COUNT) for strategy in STRATEGIES]
    for name, runs in (("first run of a strategy", first_runs), ("later runs", later_runs)):
        total = median(run_seconds for run_seconds, _ in runs)
        configuration = median(configuration_seconds for _, configuration_seconds in runs)
        print(f"{name}: {total:.2f} s, of which {configuration:.2f} s ({configuration / total:.0%}) configure it")


if __name__ == "__main__":
    main()
