"""Prints the median seconds of one training step of `cifar100`, once compiling is over. Arguments are overrides."""

import sys
import time
from statistics import median

from lightning.pytorch import Callback

from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.hardware import make_trainer
from mindgap.run.plan import Planner
from mindgap.support.process import keep_freed_memory

WARM_UP, TIMED = 4, 12


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


if __name__ == "__main__":
    keep_freed_memory()
    overrides = ["benchmark=cifar100", "strategy=er", "tasks=1", f"steps={WARM_UP + TIMED}", "accelerator=cpu"]
    plan, clock = Planner().plan(Composer().request([*overrides, *sys.argv[1:]])), Clock()
    strategy, data = assemble(plan)
    make_trainer(plan.settings, [clock]).fit(strategy, datamodule=data)
    print(median(end - start for start, end in zip(clock.times[WARM_UP - 1 :], clock.times[WARM_UP:], strict=False)))
