"""Print the median seconds of one training step of `benchmark=cifar100`, once any compiling is over.

Any arguments are overrides of `mindgap train`, such as `compile=true`.
"""

import sys
import time
from itertools import pairwise
from statistics import median

from lightning.pytorch import Callback

from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.hardware import make_trainer
from mindgap.run.plan import Planner
from mindgap.support.process import keep_freed_memory

WARM_UP_STEPS = 4
TIMED_STEPS = 12


class StepClock(Callback):
    """Records the time at which each training step ends."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        """Note the time."""
        self.end_times.append(time.perf_counter())


def main(extra_overrides: list[str]) -> None:
    """Train for a few steps without evaluating, and print the median time of those after the warm-up."""
    keep_freed_memory()
    steps = WARM_UP_STEPS + TIMED_STEPS
    overrides = ["benchmark=cifar100", "strategy=er", "tasks=1", f"steps={steps}", "accelerator=cpu", *extra_overrides]
    plan = Planner().plan(Composer().resolve_config(overrides))
    strategy, data = assemble(plan)
    clock = StepClock()
    make_trainer(plan.settings, [clock]).fit(strategy, datamodule=data)
    print(median(end - start for start, end in pairwise(clock.end_times[WARM_UP_STEPS - 1 :])))


if __name__ == "__main__":
    main(sys.argv[1:])
