from contextlib import ExitStack

from mindgap.config.composer import Composer
from mindgap.run.worker import assign_gpu


def test_workers_go_round_the_gpus_and_take_freed_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("mindgap.run.worker.gpu_count", lambda: 4)
    composer, jobs = Composer(), [ExitStack() for _ in range(8)]

    def start(job, *overrides):
        return jobs[job].enter_context(assign_gpu(composer.resolve_config(overrides), tmp_path)).settings.device

    assert [start(job) for job in range(5)] == [0, 1, 2, 3, 0]
    jobs[2].close()
    assert [start(5), start(6, "device=1"), start(7, "accelerator=cpu")] == [2, 1, None]
    for job in jobs:
        job.close()
