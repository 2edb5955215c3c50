"""Weights come from a server that the test runs itself, and counts the requests to."""

import functools
import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import timm
import torch

from mindgap import UserError
from mindgap.models.adopted import from_timm
from mindgap.run.network import build_network


@pytest.fixture
def server(tmp_path, monkeypatch):
    requests = []

    class Counting(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            requests.append(self.path)
            time.sleep(0.3)  # so that a second job would start its own download meanwhile
            return super().send_head()

        def log_message(self, *_):
            pass

    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Counting, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield address, requests
        running.shutdown()


def by_url(address):
    only_a_url = {"hf_hub_id": None, "url": f"{address}/weights.pth"}
    return from_timm((3, 8, 8), "test_resnet", input_size=16, pretrained_cfg_overlay=only_a_url)


def test_weights_with_only_a_url_are_fetched_once_and_never_offline(server, monkeypatch):
    address, requests = server
    with pytest.raises(UserError, match="MINDGAP_OFFLINE is set"):
        by_url(address)
    assert requests == []
    monkeypatch.delenv("MINDGAP_OFFLINE")
    with ThreadPoolExecutor(2) as jobs:
        list(jobs.map(by_url, [address] * 2))
    monkeypatch.setenv("MINDGAP_OFFLINE", "1")
    assert torch.equal(by_url(address).module.conv1[0].weight, torch.load("weights.pth")["conv1.0.weight"])
    assert requests == ["/weights.pth"]


def test_offline_holds_for_a_hub_that_was_imported_earlier(server, monkeypatch, tmp_path):
    address, requests = server
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    where = {"repo_id": "a/b", "filename": "c", "endpoint": address, "cache_dir": str(tmp_path / "hub")}
    with pytest.raises(UserError, match="LocalEntryNotFoundError"):
        build_network({"_target_": "huggingface_hub.hf_hub_download"} | where, (6,), ["a", "b"], "linear")
    assert (requests, huggingface_hub.constants.HF_HUB_OFFLINE) == ([], False)
