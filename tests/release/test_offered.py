"""A program written against the first release still finds everything that it was offered."""

import hashlib
import inspect
import pickle
from pkgutil import resolve_name

import pytest
from helpers import ROOT

import mindgap
from mindgap.cli.main import parser_of
from mindgap.config.composer import Composer
from mindgap.store.identity import flatten, run_name
from mindgap.support.old_names import AS_RELEASED, TODAY
from mindgap.training import strategies


@pytest.fixture
def offered(expected):
    return expected["offered"]


def test_names_and_flags(offered):
    assert set(offered["names"]) <= set(mindgap.__all__)
    assert all(issubclass(getattr(strategies, name), strategies.Strategy) for name in offered["strategies"])
    for command, flags in offered["flags"].items():
        assert set(flags) <= set(parser_of(command)._option_string_actions)


def test_signatures_only_gain_optional_parameters(offered):
    for path, then in offered["signatures"].items():
        now = inspect.signature(resolve_name(f"mindgap:{path}")).parameters
        for place, (name, kind, default) in enumerate(then):
            assert now[name].kind.name == kind, path
            assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(name) == place, path
            assert default in (None, repr(now[name].default)), path
        added = [parameter for name, parameter in now.items() if name not in {entry[0] for entry in then}]
        assert all(p.default is not p.empty or p.kind.name.startswith("VAR") for p in added), path


def test_config_keys_keep_their_defaults_and_runs_their_names(offered):
    composer = Composer()
    for line, then in offered["configs"].items():
        config = composer.request(line.split()).settings.config
        now = {key: AS_RELEASED.get(str(value), value) for key, value in flatten(config).items()}
        now["wandb.project"] = now["wandb.project"] or "mindgap"  # null leaves room for $WANDB_PROJECT
        assert {key: now.get(key, "gone") for key in then["values"]} == then["values"], line
        assert run_name(config) == then["name"] or line.startswith("probes="), line


def test_the_releases_examples_stay_as_they_are(offered):
    """.ci/run runs them. Show something new in a new example."""
    for name, digest in offered["examples"].items():
        assert hashlib.sha256((ROOT / name).read_bytes().replace(b"\r\n", b"\n")).hexdigest() == digest, name


def test_old_paths_import_and_unpickle():
    for old, new in TODAY.items():
        module, _, name = old.rpartition(".")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is resolve_name(new)
    with pytest.raises(ImportError):
        from mindgap.parts.losses import NoSuchLoss  # noqa: F401
