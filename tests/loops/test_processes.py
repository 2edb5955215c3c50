import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import two_processes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_two_processes_give_what_one_does(no_figures):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
    }
    ranks = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), rank) for rank in "01"]
    workers = [subprocess.Popen([sys.executable, two_processes.__file__], env=env) for env in ranks]
    try:
        two_processes.main()
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    alone, first, second = (json.loads(Path(f"{name}.json").read_text()) for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert alone.pop("other rows") is None
    assert all("read different examples" in own.pop("other rows") for own in (first, second))
    assert first["realistic"] == second["realistic"]
    assert all("do not hold the same model" in error for error in first["drifting"] + second["drifting"])
    for name, expected in alone.items():
        if scored := expected.pop("scored", None):
            shares = first[name].pop("scored"), second[name].pop("scored")
            assert (sum(shares), max(shares) < 0.6 * scored) == (scored, True)
        assert first[name] == second[name]
        for key, values in expected.items():
            assert first[name][key] == pytest.approx(values, abs=2e-5, rel=1e-4), (name, key)
    for run in Path("1").iterdir():
        assert (run / "history.csv").read_text() == Path("2", run.name, "history.csv").read_text()
