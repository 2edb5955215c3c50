"""The single-pass protocol, on small images, against a plain loop."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGINS, Finished
from hypothesis import given
from hypothesis import strategies as st

import mindgap
from mindgap.config.composer import Composer
from mindgap.data.timeline import Position, Timeline
from mindgap.methods.memory import Balanced, Order
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ([0.5071, 0.4865, 0.4409], [0.2009, 0.1984, 0.2023]))


@pytest.fixture
def images():
    """Four classes, with 40 training and 9 test rows each."""
    rng = np.random.default_rng(0)
    colours, arrays = 120 * np.eye(4, 3, dtype=int)[:, :, None, None], {}
    for side, count in (("train", 40), ("test", 9)):
        labels = np.repeat(np.arange(4), count)
        pixels = colours[labels] + rng.integers(0, 135, (len(labels), 3, 8, 8))
        arrays |= {f"x_{side}": pixels.astype(np.uint8), f"y_{side}": labels}
    arrays["x_test"][::3] = 0  # so that the test rows score otherwise than the validation rows
    np.savez("images.npz", **arrays)
    return arrays


ONLINE = ["benchmark=cifar100_online", "benchmark.source=folder", "data.path=images.npz", "benchmark.task_count=2"]
ONLINE += ["steps=one_pass", "model.width=4", "data.validation=0.2", "data.split=shuffled", "memory_size=10"]
ONLINE += ["batch_size=12", "replay_size=6"]


@cache
def protocol():
    return Composer().resolve_config(["benchmark=cifar100_online", "strategy=er"]).settings


def test_the_protocol():
    settings = protocol()
    assert settings.steps_per_task([2375] * 20) == [225] * 20
    assert (settings.batch_size, settings.replay_size, settings.memory_size, settings.lr) == (32, 32, 2000, 0.1)
    assert (settings.choices["memory"], settings.benchmark.shuffle_classes) == ("balanced", False)
    assert Timeline([225] * 20).evaluation_steps(settings.eval.every, settings.eval.dense) == list(range(3, 4501, 3))


def test_the_surveys_protocol():
    settings = (
        Composer().resolve_config(["benchmark=cifar100_survey", "eval.every=30", "eval.dense=[3,6,9,12,15]"]).settings
    )
    assert settings.steps_per_task([2375] * 20) == [711] * 20
    assert (settings.batch_size, settings.replay_size, settings.memory_size) == (10, 10, 2000)
    assert (settings.choices["memory"], settings.benchmark.shuffle_classes) == ("balanced", True)
    assert (settings.model["mean"], settings.model["std"]) == ([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762])
    looks = Timeline([711] * 2).evaluation_steps(settings.eval.every, settings.eval.dense)
    assert looks == sorted({*range(30, 1422, 30), 711, 714, 717, 720, 723, 726, 1422})


def test_a_dropped_batch_is_neither_trained_on_nor_stored(images):
    typed = [own for own in ONLINE if not own.startswith("memory_size")]
    request = Composer().resolve_config(Finished.small(*typed, "strategy=er", "drop_last=true", "memory_size=200"))
    strategy, data = assemble(Planner().plan(request))
    batches = [strategy.stream(data.context, step)[0] for step in range(0, data.timeline.total, 3)]
    assert list(map(len, batches)) == [12] * 10  # of 64 rows a task
    assert len(set(np.concatenate(batches))) == 120
    assert set(data.context.memory.rows(30)) == set(np.concatenate(batches))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["steps=one_pass", "drop_last=true", "batch_size=65"], "64 examples do not fill one batch of 65"),
        (["steps=5", "drop_last=false"], "only steps=one_pass"),
        (["eval.dense=[0,3]"], "a list of steps"),
    ],
)
def test_batches_and_looks_that_cannot_be_are_refused(images, refusal, typed, cause):
    rest = [own for own in ONLINE if not own.startswith(("batch_size", "steps"))]
    assert cause in refusal("train", *rest, *typed, "logger=none")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(1, 12), st.integers(1, 3))
def test_each_row_arrives_once_and_is_stored_after_its_repeats(counts, size, repeats):
    settings = protocol().model_copy(update={"batch_size": size, "repeats": repeats})
    timeline = Timeline(settings.steps_per_task(counts))
    order = Order(0, timeline, [0, *np.cumsum(counts)], size, repeats, one_pass=True)
    batches = [order.incoming(timeline.before(step)).tolist() for step in range(timeline.total)]
    assert batches == [batch for batch in batches[::repeats] for _ in range(repeats)]
    assert sorted(row for batch in batches[::repeats] for row in batch) == list(range(sum(counts)))
    memory = Balanced(order, 100, np.zeros(sum(counts), int))
    for step in range(timeline.total + 1):
        assert set(memory.rows(step)) == {row for batch in batches[: step - step % repeats] for row in batch}


def test_a_run_is_the_plain_loop(images, train):
    run = train(*ONLINE, "strategy=er", "readouts=[head,ema]")
    strategy, data = assemble(Planner().plan(Composer().resolve_config(Finished.small(*ONLINE, "strategy=er"))))
    layers, head = copy.deepcopy(strategy.model.backbone.layers), copy.deepcopy(strategy.model.head)
    optimizer = torch.optim.SGD([*layers.parameters(), *head.parameters()], lr=0.1)

    def logits(inputs, task):
        return head(layers((inputs - MEAN) / STD).mean(dim=(2, 3)))[:, : 2 * task]

    def correct(inputs, labels, task):
        layers.eval()
        return int((logits(inputs, task).argmax(dim=1) == labels).sum())

    history = []
    for step in range(36):  # 64 rows a task make six batches
        batch, task = data.batch(strategy.stream, step), 1 + step // 18
        assert batch.position == Position(task, step % 18, 18)
        layers.train()
        optimizer.zero_grad()
        F.cross_entropy(logits(batch.inputs, task), batch.labels).backward()
        optimizer.step()
        for seen in range(1, task + 1) if step % 3 == 2 else ():
            history.append((step + 1, seen, correct(*data.test.fetch(data.test.rows(seen)), task), 16))
    assert [
        (row.step, row.eval_task, row.correct, row.total) for row in run.history if row.readout == "head"
    ] == history
    assert torch.allclose(run.weights["head.weight"], head.weight, atol=1e-4)
    test = torch.from_numpy(images["x_test"]) / 255, torch.from_numpy(images["y_test"])
    assert run.metrics["final_test_acc"] == pytest.approx(100 * correct(*test, 2) / 36)
    assert run.metrics["final_test_acc"] != run.metrics["final_acc"]

    tables = mindgap.report_tables(run.folder)
    finals = [metrics["final_test_acc"] for metrics in run.summary["by_readout"].values()]
    assert tables["runs"]["final_test_acc"].tolist() == tables["summary"]["final_test_acc"].tolist() == finals


def test_steadys_losses_are_those_of_a_plain_loop(images, train):
    typed = [*(own for own in ONLINE if own != "model.width=4"), "model=mlp"]  # so narrow a ResNet amplifies rounding
    typed += ["strategy=steady", "recipe=single_pass", "optimizer=sgd"]
    typed += ["parts.teacher.decay=0.8", "parts.teacher.strength=3"]
    run = train(*typed, "lr=0.01", "readouts=[head]")
    strategy, data = assemble(Planner().plan(Composer().resolve_config(Finished.small(*typed))))
    live, teacher = strategy.model, copy.deepcopy(strategy.model).eval()
    optimizer, states = torch.optim.SGD(live.parameters(), lr=0.01), []
    for step in range(36):
        batch, classes = data.batch(strategy.stream, step), 2 + 2 * (step // 18)
        logits = 10 * live(batch.inputs)[:, :classes]
        stored = data.train.labels.numpy()[data.context.memory.rows(step)]
        expected = np.bincount(batch.labels[~batch.replayed], minlength=classes) + 0.01
        expected += 6 * np.bincount(stored, minlength=classes) / max(1, len(stored))
        loss = F.cross_entropy(logits + torch.tensor(expected).log(), batch.labels)
        states.append({key: own.clone() for key, own in live.state_dict().items() if own.is_floating_point()})
        shares = 0.8 ** np.arange(step, -1, -1)
        means = {
            key: sum(s * own[key] for s, own in zip(shares / shares.sum(), states, strict=True)) for key in states[0]
        }
        teacher.load_state_dict(means, strict=False)
        if step >= 3:
            taught = (5 * teacher(batch.inputs[-6:])[:, :classes]).softmax(dim=1).detach()
            loss = loss + 3 * 4 * (taught * (taught.log() - (logits[-6:] / 2).log_softmax(dim=1))).sum() / 6
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert torch.allclose(run.weights["head.weight"], live.head.weight, atol=1e-5)


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [("online", (None, [], "balanced", 0.99)), ("survey", (100, [0.997], "adjusted", 0.995))],
)
def test_steady_holds_its_live_network_only_with_small_batches(benchmark, expected):
    settings = Composer().resolve_config([f"benchmark=cifar100_{benchmark}", "strategy=steady"]).settings
    teachers = [part["decay"] for part in settings.parts.values()]
    assert (settings.optimizer["spread"], teachers, settings.choices["loss"], settings.average_decay) == expected


def test_the_served_model_is_scored_on_the_test_rows_only_on_request(images, train):
    shown, hidden = (train(*ONLINE, "strategy=steady", f"eval.final_test={asked}") for asked in (True, False))
    answers = mindgap.load(shown.folder)(torch.from_numpy(images["x_test"]) / 255).argmax(dim=1).numpy()
    assert shown.metrics["final_test_acc"] == pytest.approx(100 * np.mean(answers == images["y_test"]))
    assert hidden.metrics["final_test_acc"] is None
    assert hidden.history == shown.history


def test_weights_that_had_standardised_inputs_keep_them(images, train):
    first = train(*ONLINE, "tasks=1")
    second = train(*ONLINE, "tasks=1", "model=resnet18", f"init={first.folder}")
    assert second.summary["config"]["model"]["mean"] == [0.5071, 0.4865, 0.4409]


def test_a_lone_last_row_is_refused_before_training(images, refusal):
    lone = [*(own for own in ONLINE if not own.startswith("batch_size")), "batch_size=63", "strategy=finetune"]
    assert "batches of one example" in refusal("train", *lone, "logger=none")


@pytest.mark.parametrize(
    ("typed", "optimizer", "precondition"),
    [
        ([], "muon", "none"),
        (["optimizer=muon"], "muon", "none"),
        (["optimizer.momentum=0.9", "optimizer.matrix_rate=0.1"], "muon", "none"),
        (["optimizer=sgd"], "sgd", "none"),
        (["recipe=scratch", "omega=3"], "sgd", "lpr_adaptive"),
        (["steps=200"], "sgd", "lpr_adaptive"),
    ],
)
def test_steady_has_a_recipe_for_it(typed, optimizer, precondition):
    choices = Composer().resolve_config(["benchmark=cifar100_online", "strategy=steady", *typed]).settings.choices
    assert (choices["optimizer"], choices["precondition"]) == (optimizer, precondition)


def test_steady_resumes_within_a_batchs_repeats(images, train, tmp_path, monkeypatch, capsys):
    run = [*PLUGINS, *ONLINE, "strategy=steady", "loss=faulty"]
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "raise 22 0")
        with pytest.raises(RuntimeError, match="user's loss"):
            train(*run, "checkpoint_seconds=0", folder=tmp_path / "run")
    resumed, unbroken = train(*run, folder=tmp_path / "run"), train(*run)
    assert "Resuming from step 22." in capsys.readouterr().err
    assert resumed.same_weights(unbroken)
    assert resumed.history == unbroken.history
