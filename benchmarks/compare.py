"""`make bench`: time mindgap against other ways of doing the same work, such as a plain PyTorch loop.

The variants take turns, with the same number of threads. Run it on an idle machine. workloads.py describes most of the
benchmarks. In addition, `d` compares a sweep with separate commands, and `readme` shows what the search for minima adds
to the README's command.
"""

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
from workloads import MLP_FORWARD_FLOPS, MLP_UPDATE_FLOPS, WORKLOADS, Workload

from mindgap.models.kernels import batched_matmul, has_bf16
from mindgap.models.networks import ResNet18

HERE = Path(__file__).parent
TRAIN_COMMAND = [sys.executable, "-m", "mindgap", "train"]
BENCHMARK_NAMES = [*WORKLOADS, "d", "readme"]
SWEEP_SEEDS = 4
MATMUL_REPEATS = 15

Timer = Callable[[], float]  # does the work once, and returns its seconds


def command_output(*command: object) -> str:
    """Run a command and return its output. If it fails, exit with its error message."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def time_mindgap(*overrides: str, clock: str = "loop") -> float:
    """Run `mindgap train`, and return the seconds that its summary gives under the name `clock`.

    `loop` is all the time from the first update to the last evaluation, including callbacks and W&B.
    """
    with tempfile.TemporaryDirectory() as folder:
        command_output(*TRAIN_COMMAND, *overrides, "accelerator=cpu", f"hydra.run.dir={folder}")
        return json.loads(Path(folder, "summary.json").read_text())["seconds"][clock]


def time_plain_loop(workload_name: str) -> float:
    """Return the seconds that a plain PyTorch loop takes for the workload."""
    return float(command_output(sys.executable, HERE / "plain_loop.py", workload_name))


def time_resnet_step(*overrides: str) -> float:
    """Return the median seconds of one training step of a ResNet in mindgap."""
    return float(command_output(sys.executable, HERE / "resnet_step.py", *overrides))


def time_small_sweep(as_one_command: bool) -> float:
    """Return the seconds of a few short runs, as one sweep or as separate commands, with start-up and any report."""
    overrides = ["steps=[60,60]", "tasks=2", "eval.dense=10", "accelerator=cpu"]
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if as_one_command:
            command_output(*TRAIN_COMMAND, "-m", *overrides, f"seed=range({SWEEP_SEEDS})", f"hydra.sweep.dir={folder}")
        else:
            for seed in range(SWEEP_SEEDS):
                command_output(*TRAIN_COMMAND, *overrides, f"seed={seed}", f"hydra.run.dir={folder}/{seed}")
    return time.perf_counter() - started


@cache
def peak_flops_per_second() -> float:
    """Return the best rate of a float32 matrix product on this machine, with torch's kernel or with mindgap's."""
    left = torch.rand(2048, 1024)
    right = torch.rand(1024, 1024)
    kernels = (lambda: F.linear(left, right), lambda: batched_matmul(left[None], right.T[None]))
    seconds = []
    for _ in range(MATMUL_REPEATS):
        for multiply in kernels:
            started = time.perf_counter()
            multiply()
            seconds.append(time.perf_counter() - started)
    return 2 * 2048 * 1024 * 1024 / min(seconds)


def count_flops(workload: Workload) -> float:
    """Return the floating-point operations of the workload's training and evaluation."""
    trained, evaluated = workload.example_counts()
    if not workload.resnet:
        return trained * MLP_UPDATE_FLOPS + evaluated * MLP_FORWARD_FLOPS
    with FlopCounterMode(display=False) as counter:
        ResNet18((3, 32, 32))(torch.zeros(2, 3, 32, 32))
    forward_flops = counter.get_total_flops() / 2  # for one of the two images
    return forward_flops * (3 * trained + evaluated)  # an update costs about three forward passes


def resnet_step_variants() -> dict[str, Timer]:
    """Return timers for one ResNet step: in mindgap, in the plain loop, and with each option that speeds it up."""
    full_steps = sum(WORKLOADS["step"].steps) - 0.5  # the plain loop's first batch is half as large, without replay
    variants = {"mindgap": time_resnet_step, "plain loop": lambda: time_plain_loop("step") / full_steps}
    options = ["compile=true"]
    if has_bf16():
        options += ["precision=bf16-mixed", "precision=bf16-mixed compile=true"]
    for option in options:
        variants[option] = partial(time_resnet_step, *option.split())
    return variants


def benchmark_variants(name: str) -> dict[str, Timer]:
    """Return a timer for each way of doing the named benchmark's work. The one called `mindgap` is the reference."""
    if name == "d":
        return {"mindgap": partial(time_small_sweep, True), "separate commands": partial(time_small_sweep, False)}
    if name == "readme":
        readme_command = partial(time_mindgap, "strategy=lpr", "lr=0.5", "omega=0.01", "data.allow_sample=false")
        return {"mindgap": readme_command, "eval.search=false": partial(readme_command, "eval.search=false")}
    if name == "step":
        return resnet_step_variants()

    workload = WORKLOADS[name]
    if name.startswith("steady"):
        baseline = partial(time_mindgap, *workload.overrides(), clock="training")
        return {"mindgap": baseline, "strategy=steady": partial(baseline, "strategy=steady")}
    baseline = partial(time_mindgap, *workload.overrides())
    variants = {
        "mindgap": baseline,
        "plain loop": partial(time_plain_loop, name),
        "floor": lambda: count_flops(workload) / peak_flops_per_second(),  # the arithmetic alone, at the peak rate
    }
    if name == "b":
        search = ["eval.every=50", "eval.dense=10", "eval.search=true", "eval.search_budget=null"]
        variants["the search, in place of every step"] = partial(baseline, *search)
    if name in ("a", "c") and has_bf16():
        variants["precision=bf16-mixed"] = partial(baseline, "precision=bf16-mixed")
    return variants


def print_comparison(name: str, variants: dict[str, Timer], round_count: int) -> None:
    """Time the variants in turn, and print each one's median seconds and its ratio to mindgap's."""
    rounds = []
    for _ in range(round_count):
        rounds.append({variant: timer() for variant, timer in variants.items()})
    for variant in variants:
        median_seconds = median(seconds[variant] for seconds in rounds)
        ratios = [seconds[variant] / seconds["mindgap"] for seconds in rounds]
        ratio_text = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:14}{variant:35}{median_seconds:8.3f} s   {ratio_text}", flush=True)


def cpu_name() -> str:
    """Return the processor's model name."""
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    return names[0] if names else platform.processor()


def main() -> None:
    """Describe the machine, and run the chosen benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=BENCHMARK_NAMES, help=f"some of {', '.join(BENCHMARK_NAMES)}")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each variant")
    options = parser.parse_args()

    os.environ["WANDB_MODE"] = "offline"
    gflops = peak_flops_per_second() / 1e9
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, {gflops:.0f} GFLOP/s in fp32, torch {torch.__version__}")
    print(f"{'work':14}{'variant':35}    median   its time over mindgap's (least to most)")
    for name in options.work:
        print_comparison(name, benchmark_variants(name), options.rounds)


if __name__ == "__main__":
    main()
