"""Settings that depend on each other or on the data: none is dropped or stretched in silence."""

from pathlib import Path

import numpy as np
import pytest
from helpers import Finished

from mindgap import UserError
from mindgap.config.composer import Composer
from mindgap.run.grid import expand_sweep
from mindgap.run.plan import Planner


def plan(line, composer=None):
    return Planner().plan((composer or Composer()).resolve_config(Finished.small(*line.split())))


@pytest.mark.parametrize(
    "line", ["eval.dense=13", "eval.dense=[3,13]", "eval={dense:13}", "eval.dense=13 steps=[40,12]"]
)
def test_dense_steps_beyond_the_tasks_are_refused(line):
    with pytest.raises(UserError, match=r"eval\.dense=.*more than 12 steps"):
        plan(line)


def test_dense_steps_in_the_users_own_file_are_refused():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/long.yaml").write_text("# @package _global_\neval: {dense: 13}")
    with pytest.raises(UserError, match=r"eval\.dense=13"):
        plan("experiment=long", Composer(Path("mine").absolute()))


@pytest.mark.parametrize(
    "line",
    [
        "eval.dense=12",
        "steps=3",
        "steps=3 experiment=thesis",
        "eval.dense=13 tasks=1",
        "eval.dense=9 tasks=3 steps=[2,2,9]",
    ],
)
def test_dense_steps_that_fit_or_were_not_typed_are_accepted(line):
    assert plan(line)


def test_a_stored_run_keeps_its_dense_steps():
    resolved = Composer().resolve_config(Finished.small("eval.dense=13"))
    assert Planner().plan(resolved, stored=plan("").description)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("experiment=aar_mnist lr=0.05", "lr=0.05 contradicts the sweep's variant `strategy=er lr=0.01`"),
        ("experiment=steady strategy=lpr omega=1", "omega=1 contradicts"),
        ("experiment=steady_ablation lr=3", "lr=3 contradicts the sweep's variant `lr=1`"),
        ("experiment=cifar100_survey seed=7", "seed=7 contradicts"),
        ("experiment=cifar100_survey seed=7,0", "that job has no strategy"),
        ("experiment=aar_scales strategy=angular loss=ce seed=0", "`strategy=angular scale=3` cannot run"),
        ("sweep.variants=['lr=1,2']", "several values for one key"),
    ],
)
def test_a_value_that_contradicts_a_variant_is_refused(line, words):
    with pytest.raises(UserError, match=words):
        expand_sweep(Composer(), line.split())


@pytest.mark.parametrize(
    ("line", "strategies", "left_out"),
    [
        ("experiment=aar_lite strategy=aar", ["aar"], "strategy=ncm; strategy=ace; strategy=angular."),
        ("experiment=aar_mnist strategy=aar,mir lr=0.05", ["aar", "mir"], "strategy=er lr=0.01"),
        ("experiment=aar_cifar_scales strategy=angular scale=10", ["angular"], "strategy=angular scale=20"),
        ("experiment=steady lr=5e-1", ["steady", "joint", "lpr"], ""),
        ("experiment=steady sweep.variants=[] strategy=lpr omega=1", ["lpr"], ""),
    ],
)
def test_variants_are_selected_with_a_notice(line, strategies, left_out, capsys):
    jobs = expand_sweep(Composer(), [*line.split(), "seed=0"])
    assert [job.resolved_config.settings.choices["strategy"] for job in jobs] == strategies
    said = " ".join(capsys.readouterr().err.split())
    assert left_out in said if left_out else not said


def own_data(shape, name="x"):
    inputs = np.random.default_rng(0).random((80, *shape))
    np.savez("data.npz", **{name: inputs, name.lower().replace("x", "y"): np.arange(80) % 4})
    return ["benchmark=folder", "data.path=data.npz", "benchmark.cut=class"]


@pytest.mark.parametrize("strategy", ["aar", "angular", "steady"])
@pytest.mark.parametrize(
    ("shape", "name", "model"), [((6,), "x", "mlp"), ((6,), "X_train", "mlp"), ((6, 6), "x", "resnet18")]
)
def test_the_automatic_model_gets_the_presets_of_what_it_builds(strategy, shape, name, model):
    line = [*own_data(shape, name), f"strategy={strategy}"]
    assert Composer().resolve_config(line).presets == Composer().resolve_config([*line, f"model={model}"]).presets


@pytest.mark.parametrize("strategy", ["aar", "steady"])
def test_a_stored_run_on_vectors_keeps_the_presets_that_it_had(strategy, train, monkeypatch):
    line = [*own_data((6,)), f"strategy={strategy}", "model=auto", "steps=2"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("mindgap.config.recipes.holds_feature_vectors", lambda _: False)
        stored = train(*line)
    assert train(*line, folder=stored.folder).summary == stored.summary


@pytest.mark.parametrize(
    ("strategy", "argument"),
    [("aar", "loss.s_min"), ("angular", "loss.scale"), ("lpr", "precondition.omega"), ("steady", "precondition.omega")],
)
def test_an_argument_that_repeats_a_setting_changes_that_setting(strategy, argument):
    def resolve(key):
        return Composer().resolve_config(["benchmark=split_mnist", f"strategy={strategy}", f"{key}=1.5"])

    setting = argument.split(".")[1]
    by_argument, by_setting = resolve(argument), resolve(setting)
    assert by_argument.settings.config[setting] == 1.5
    assert by_argument.settings.config == by_setting.settings.config
    assert by_argument.presets == by_setting.presets


def test_an_argument_that_defaults_to_another_setting_leaves_that_setting_alone():
    config = Composer().resolve_config(["strategy=agem", "replay_size=20", "parts.agem.rows=7"]).settings.config
    assert (config["replay_size"], config["parts"]["agem"]["rows"]) == (20, 7)
