"""`make bench`: the same work on each side, interleaved, with the same threads. Run it on an idle machine."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from workloads import MLP_FORWARD, MLP_UPDATE, WORKLOADS, Workload

from mindgap.models.kernels import has_bf16, product
from mindgap.models.networks import ResNet18

HERE = Path(__file__).parent
TRAIN = [sys.executable, "-m", "mindgap", "train"]
NAMES = [*WORKLOADS, "d", "readme"]


def output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def ours(*overrides: str, clock: str = "loop") -> float:
    """By default, all the time from the first update to the last evaluation, callbacks and W&B included."""
    with tempfile.TemporaryDirectory() as folder:
        output(*TRAIN, *overrides, "accelerator=cpu", f"hydra.run.dir={folder}")
        return json.loads(Path(folder, "summary.json").read_text())["seconds"][clock]


def plain(name: str) -> float:
    return float(output(sys.executable, HERE / "plain_loop.py", name))


def step(*overrides: str) -> float:
    return float(output(sys.executable, HERE / "resnet_step.py", *overrides))


def small_sweep(together: bool) -> float:
    """Whole commands, start-up and report included."""
    options, started = ["steps=[60,60]", "tasks=2", "eval.dense=10", "accelerator=cpu"], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if together:
            output(*TRAIN, "-m", *options, "seed=range(4)", f"hydra.sweep.dir={folder}")
        for seed in range(0 if together else 4):
            output(*TRAIN, *options, f"seed={seed}", f"hydra.run.dir={folder}/{seed}")
    return time.perf_counter() - started


@cache
def matrix_rate() -> float:
    """The best fp32 FLOP/s that either kernel reaches."""
    left, right, seconds = torch.rand(2048, 1024), torch.rand(1024, 1024), []
    for multiply in (lambda: F.linear(left, right), lambda: product(left[None], right.T[None])) * 15:
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return 2 * 2048 * 1024 * 1024 / min(seconds)


def flops(work: Workload) -> float:
    trained, evaluated = work.rows()
    if not work.resnet:
        return trained * MLP_UPDATE + evaluated * MLP_FORWARD
    with FlopCounterMode(display=False) as counter:
        ResNet18((3, 32, 32))(torch.zeros(2, 3, 32, 32))
    return counter.get_total_flops() / 2 * (3 * trained + evaluated)


def compare(name: str, sides: dict[str, Callable[[], float]], rounds: int) -> None:
    times = [{side: measure() for side, measure in sides.items()} for _ in range(rounds)]
    for side in sides:
        ratios = [each[side] / each["mindgap"] for each in times]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:14}{side:35}{median(each[side] for each in times):8.3f} s   {spread}", flush=True)


def sides_of(name: str) -> dict[str, Callable[[], float]]:
    if name == "d":
        return {"mindgap": partial(small_sweep, True), "separate commands": partial(small_sweep, False)}
    if name == "readme":  # what the search costs the README's command
        command = partial(ours, "strategy=lpr", "lr=0.5", "omega=0.01", "data.allow_sample=false")
        return {"mindgap": command, "eval.search=false": partial(command, "eval.search=false")}
    work = WORKLOADS[name]
    if name == "step":  # one ResNet step; the plain loop's first has half the rows
        sides = {"mindgap": step, "plain loop": lambda: plain(name) / (sum(work.steps) - 0.5)}
        for options in ("compile=true", "precision=bf16-mixed", "precision=bf16-mixed compile=true"):
            sides |= {options: partial(step, *options.split())} if has_bf16() or "bf16" not in options else {}
        return sides
    if name.startswith("steady"):  # training time alone
        baseline = partial(ours, *work.overrides(), clock="training")
        return {"mindgap": baseline, "strategy=steady": partial(baseline, "strategy=steady")}
    sides = {"mindgap": partial(ours, *work.overrides())}
    sides |= {"plain loop": partial(plain, name), "floor": lambda: flops(work) / matrix_rate()}
    if name == "b":
        search = "eval.every=50", "eval.dense=10", "eval.search=true", "eval.search_budget=null"
        sides["the search, in place of every step"] = partial(ours, *work.overrides(), *search)
    if name in ("a", "c") and has_bf16():
        sides["precision=bf16-mixed"] = partial(ours, *work.overrides(), "precision=bf16-mixed")
    return sides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=NAMES, help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["WANDB_MODE"], info, rate = "offline", Path("/proc/cpuinfo"), matrix_rate()
    cpu = re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else "") or [platform.processor()]
    print(f"{cpu[0]}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s in fp32, torch {torch.__version__}")
    print(f"{'work':14}{'side':35}    median   its time over mindgap's (least to most)")
    for name in options.work:
        compare(name, sides_of(name), options.rounds)


if __name__ == "__main__":
    main()
