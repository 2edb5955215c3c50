"""What the scripts that make the archives share. They run with the release's own source on the path."""

import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from mindgap.training.checkpoint import Checkpoints

from mindgap.cli.main import run_command


def run(line, code=0):
    assert run_command(line.split()) == code, line


def stop_in_task_two(line):
    observe = Checkpoints.observe

    def stopping(self, step):
        self.signalled = signal.SIGTERM if step == self.timeline.ends[0] + 3 else None
        observe(self, step)

    with patch.object(Checkpoints, "observe", stopping):
        run(line, 128 + signal.SIGTERM)


def outcome(line):
    with tempfile.TemporaryDirectory() as folder:
        run(line.format(folder))
        saved = torch.load(Path(folder, "model.pt"))
        heads = {key: saved[key]["head.weight"].tolist() for key in ("state_dict", "live_state_dict")}
        return {name: Path(folder, f"{name}.csv").read_text() for name in ("history", "scalars")} | heads


def anonymous(info):
    info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", 0
    return None if info.name.endswith((".png", ".lock", "/report", "multirun.yaml", ".hydra", ".html")) else info
