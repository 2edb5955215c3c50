"""`update`, and `repair` where the check fails, on three shifts of PACS. It goes on where it stopped.

Each domain's images are dealt out once: 45% train, 20% are the runs' test rows, and the rest are fresh rows that no run
sees. A third of those are validation rows, for choosing settings."""

import argparse
import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd

import mindgap
from mindgap.cli.main import run_command

SHIFTS = {
    "sketch": ("photo", "art_painting"),
    "cartoon": ("photo", "art_painting"),
    "art_painting": ("cartoon", "sketch"),
}
SIDES = {"train": 0.45, "test": 0.2, "validation": 0.35 / 3, "fresh": 0.7 / 3}
COMMON = ["benchmark=folder", "logger=none", "batch_size=16", "replay_size=16", "eval.dense=0", "eval.every=1000"]
FIRST = [
    "model=timm/resnet18.a1_in1k",
    "model.input_size=64",
    "benchmark.task_count=1",
    "strategy=finetune",
    "steps=300",
]
FIRST += ["optimizer=adamw", "lr=0.001", "schedule=warmup_cooldown"]
METHODS = ["strategy=steady", "strategy=er optimizer=adamw lr=0.001 schedule=warmup_cooldown"]


def rows_of(pacs: Path, domains: tuple[str, ...]) -> pd.DataFrame:
    parts = []
    for files in (sorted((pacs / domain).glob("*/*")) for domain in domains):
        sides = np.random.default_rng(0).choice(list(SIDES), len(files), p=list(SIDES.values()))
        parts.append(pd.DataFrame({"path": files, "label": [file.parent.name for file in files], "split": sides}))
    return pd.concat(parts)


def listed(rows: pd.DataFrame, path: Path) -> Path:
    rows[rows["split"].isin(["train", "test"])].to_csv(path, index=False)
    return path


def command(*arguments: object) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        code = run_command(list(map(str, arguments)))
    assert code != 2, arguments
    return code


def is_right(run: Path, rows: pd.DataFrame) -> np.ndarray:
    return np.array(mindgap.load(run).predict(rows["path"].tolist())) == rows["label"].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="a folder for each domain")
    parser.add_argument("out", type=Path, help="for the runs, and fresh.csv with the results")
    parser.add_argument("--rows", choices=["fresh", "validation"], default="fresh")
    parser.add_argument("--shifts", nargs="+", default=list(SHIFTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    options = parser.parse_args()
    pacs, out = options.pacs.absolute(), options.out.absolute()
    out.mkdir(exist_ok=True)
    for shift in options.shifts:
        old, new = rows_of(pacs, SHIFTS[shift]), rows_of(pacs, (shift,))
        first, adopted = out / f"first_{SHIFTS[shift][0]}", out / f"adopted_{SHIFTS[shift][0]}"
        data = f"data.path={listed(old, first.with_suffix('.csv'))}"
        command("train", *COMMON, data, *FIRST, f"hydra.run.dir={first}")
        command("train", *COMMON, data, f"init={first}", "steps=0", f"hydra.run.dir={adopted}")
        scored = [rows[rows["split"] == options.rows] for rows in (old, new)]
        was_right = [is_right(adopted, rows) for rows in scored]
        for seed, method in ((seed, method) for seed in options.seeds for method in options.methods):
            run = out / f"{shift} {seed} {method}"
            if (result := Path(f"{run} {options.rows}.json")).exists():
                continue
            command(
                "update",
                adopted,
                listed(new, out / f"{shift}.csv"),
                "--out",
                run,
                "steps=60",
                f"seed={seed}",
                *method.split(),
            )
            served, share = run, 1.0
            if code := command("check", run, "--no-explain"):
                served = Path(f"{run} repaired")
                code = 0 if served.exists() else command("repair", run, "--out", served)
                share = json.loads((served / "summary.json").read_text())["repair"]["share"] if served.exists() else 0
            figures = {"shift": shift, "seed": seed, "method": method, "rows": options.rows, "share": share}
            figures |= {"passes": not code, "new_before": 100 * was_right[1].mean()}
            figures["new_unrepaired"] = figures["new_after"] = 100 * is_right(run, scored[1]).mean()
            if not code:
                figures["flips"] = 100 * (was_right[0] & ~is_right(served, scored[0])).mean()
            if served != run:
                figures["new_after"] = figures["new_before"] if code else 100 * is_right(served, scored[1]).mean()
            result.write_text(json.dumps(figures))
            print(result.read_text(), flush=True)
    results = pd.DataFrame(json.loads(path.read_text()) for path in sorted(out.glob(f"* {options.rows}.json")))
    results.round(3).to_csv(out / f"{options.rows}.csv", index=False)


if __name__ == "__main__":
    main()
