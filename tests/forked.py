"""A real process for real signals, without the seconds that a new interpreter spends on importing torch."""

import os
import sys
import tempfile
import traceback
from importlib import import_module

from joblib.externals.loky.backend.context import set_start_method

from mindgap.cli.main import run_command


class Forked:
    """Runs a command in a process group of its own. `prepare` is called there first."""

    def __init__(self, *arguments, env=(), prepare=lambda: None):
        import_module("mindgap.run.fit")
        self.returncode, self._log = None, tempfile.TemporaryFile("w+", 1)  # noqa: SIM115
        self.pid = os.fork()
        if not self.pid:
            code = 70
            try:
                os.setsid()
                os.environ.update(env)
                sys.stdout = sys.stderr = self._log
                set_start_method("fork", force=True)  # for a sweep's workers
                prepare()
                code = run_command([str(argument) for argument in arguments])
            except BaseException:
                traceback.print_exc()
            finally:
                _stop_workers()
                os._exit(code)

    def poll(self, options=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self):
        self.poll(0)
        return self

    @property
    def said(self):
        self._log.seek(0)
        return self._log.read()


def _stop_workers():
    from multiprocessing import active_children

    for worker in active_children():
        worker.kill()
