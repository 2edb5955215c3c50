"""A fixed class order, unequal tasks, epochs, and blurry or gradual boundaries."""

import numpy as np
import pytest
import torch
from helpers import Finished
from hypothesis import given
from hypothesis import strategies as st
from stepping import COMPOSER, assembled

import mindgap
from mindgap.cli.main import run_command
from mindgap.data.blur import blur_tasks
from mindgap.data.class_groups import ClassGrouping
from mindgap.data.dataset import Dataset
from mindgap.data.examples import Examples
from mindgap.data.tasks import cut_into_tasks
from mindgap.run.plan import Planner

SPLIT = "benchmark=split_mnist"


def plan_of(*overrides):
    return Planner().plan(COMPOSER.resolve_config(list(overrides)))


def numbered_images(count=120):
    """Images of 2 × 2 pixels whose first pixel is their number, in 6 classes. Every fifth is a test example."""
    images = np.zeros((count, 1, 2, 2), np.uint8)
    images[:, 0, 0, 0] = np.arange(1, count + 1)
    return Dataset(images, np.arange(count) % 6, list("abcdef"), is_test=np.arange(count) % 5 == 0)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_class_order_and_task_sizes_hold_for_every_seed(seed):
    order = "benchmark.class_order=[9,8,7,6,5,4,3,2,1,0]"
    plan = plan_of(
        "benchmark=cifar100", "benchmark.source=mnist", order, "benchmark.task_sizes=[6,3,1]", f"seed={seed}"
    )
    assert plan.description["task_names"] == ["9, 8, 7, 6, 5, 4", "3, 2, 1", "0"]
    labels = plan.sequence.dataset.labels
    assert [set(labels[task.test]) for task in plan.sequence.tasks] == [{4, 5, 6, 7, 8, 9}, {1, 2, 3}, {0}]


@pytest.mark.parametrize(
    ("classes", "order", "expected"),
    [
        (["cat", "dog", "eel"], ["eel", "cat", "dog"], [2, 0, 1]),
        (["cat", "dog", "eel"], [2, 0, 1], [2, 0, 1]),
        (["1", "2", "3"], [3, 1, 2], [2, 0, 1]),  # These are names.
        (["1", "2", "3"], [2, 0, 1], [2, 0, 1]),  # No class is called 0, so these are positions.
    ],
)
def test_classes_are_given_by_name_or_by_number(classes, order, expected):
    assert np.concatenate(ClassGrouping(order=order).group(classes, 3, seed=0)).tolist() == expected


def test_epochs_pass_over_each_task_that_many_times():
    _, data = assembled(SPLIT, "steps=null", "epochs=[3,2]", "batch_size=20")
    assert data.timeline.steps == [15, 10]  # Each task has 100 examples.
    arrivals = np.concatenate([data.context.order.incoming(data.timeline.before(step)) for step in range(25)])
    assert np.bincount(arrivals).tolist() == [3] * 100 + [2] * 100


def test_steps_on_the_command_line_replace_a_benchmarks_epochs():
    settings = COMPOSER.resolve_config(["benchmark=split_cifar10", "steps=7"]).settings
    assert (settings.steps, settings.epochs) == (7, None)


@given(share=st.floats(0.01, 0.9), seed=st.integers(0, 100), task_count=st.sampled_from([2, 3, 6]))
def test_a_blur_deals_that_share_evenly_and_loses_nothing(share, seed, task_count):
    pure = cut_into_tasks(numbered_images(), "class", task_count=task_count)
    blurred = blur_tasks(pure, share, seed)
    for origin, task in enumerate(pure.tasks):
        assert np.array_equal(blurred.tasks[origin].test, task.test)
        received = [np.intersect1d(other.train, task.train) for other in blurred.tasks]
        assert sorted(np.concatenate(received)) == sorted(task.train)
        counts = [len(examples) for index, examples in enumerate(received) if index != origin]
        assert abs(sum(counts) - share * len(task.train)) <= 0.5
        assert max(counts) - min(counts) <= 1


def test_a_dealt_example_keeps_the_rotation_of_its_own_task():
    train = Examples(blur_tasks(cut_into_tasks(numbered_images(), "rotation", angles=[0, 180]), 0.25, 0), "train")
    for task, upright_count in ((1, 72), (2, 24)):
        images, _ = train.fetch(train.rows(task))
        assert (len(images), int((images[:, 0, 0, 0] > 0).sum())) == (96, upright_count)


@pytest.mark.parametrize("strategy", ["er", "joint", "icarl"])
def test_a_fade_scales_the_new_tasks_share_and_the_previous_task_fills_in(strategy):
    def tasks_by_step(*overrides):
        module, data = assembled(SPLIT, f"strategy={strategy}", "tasks=3", "batch_size=20", *overrides)
        return [data.train.tasks_of(module.stream(data.context, step)[0]) for step in range(24, 36)]

    for step, (faded, abrupt) in enumerate(zip(tasks_by_step("benchmark.fade=10"), tasks_by_step(), strict=True)):
        assert len(faded) == len(abrupt)
        assert abs((faded == 3).sum() - min(1, step / 10) * (abrupt == 3).sum()) <= 0.5
        assert (faded == 1).sum() == (abrupt == 1).sum()


def test_under_a_fade_the_memory_holds_only_examples_that_have_arrived():
    _, data = assembled(SPLIT, "benchmark.fade=10", "memory_size=500")
    arrived = set()
    for step in range(data.timeline.total):
        arrived |= set(data.context.order.incoming(data.timeline.before(step)))
        stored = data.context.memory.rows(step + 1)
        assert set(stored) <= arrived
        assert len(set(stored)) == len(stored)


def test_a_task_aware_readout_chooses_among_the_tasks_own_classes(train, refusal):
    run = train(SPLIT, "strategy=finetune", "tasks=3", "benchmark.blur=0.1", "readouts=[task_aware]")
    model = mindgap.load(run.folder)
    test = Examples(plan_of(SPLIT).sequence, "test")
    expected = []
    for task in (1, 2, 3):
        inputs, labels = test.fetch(test.rows(task))
        first_class = 2 * task - 2
        predictions = first_class + model(inputs)[:, first_class : first_class + 2].argmax(dim=1)
        expected.append(100 * float(torch.mean((predictions == labels).double())))
    assert run.metrics["final_acc_per_task"] == pytest.approx(expected)
    assert run.metrics["final_acc"] > run.summary["by_readout"]["head"]["final_acc"] + 10

    # A saved model has no task labels, so these scores must not vouch for it.
    assert "a saved model is not" in refusal("check", run.folder)
    assert "a saved model is not" in refusal("export", run.folder, "--out", "model.safetensors")
    titles = set(mindgap.report_tables(run.folder)["runs"]["benchmark"])
    assert titles == {"split_mnist", "split_mnist (task-incremental)"}


def test_seeds_whose_epochs_have_other_lengths_are_pooled(train):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), [40, 80, 120, 160])
    np.savez("uneven.npz", x=(np.eye(4)[labels] * 4 + rng.normal(size=(400, 4))).astype("float32"), y=labels)
    settings = ["benchmark=folder", "data.path=uneven.npz", "steps=null", "epochs=2", "strategy=er"]
    runs = [train(*settings, f"seed={seed}") for seed in (0, 1)]
    assert runs[0].summary["steps"] != runs[1].summary["steps"]
    assert mindgap.report_tables(*(run.folder for run in runs))["summary"]["n"].tolist() == [2]

    np.savez("new.npz", x=rng.normal(size=(200, 4)).astype("float32"), y=labels[::2])
    assert run_command(["update", str(runs[0].folder), "new.npz", "--out", "update", "strategy=er"]) == 0
    assert Finished("update").summary["config"]["epochs"] == [0, 0, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("benchmark.class_order=[0,1,2]", "lacks 3, 4, 5 and 4 more"),
        ("benchmark.class_order=[0,1,2,3,4,5,6,7,8,8]", "'8' more than once"),
        ("benchmark.class_order=[0,one]", "there is no class 'one'"),
        ("benchmark.task_sizes=[4,4]", "adds up to 8, but the data have 10"),
        ("benchmark.task_sizes=[5,5] benchmark.task_count=3", "takes the place of benchmark.task_count"),
        ("benchmark.task_sizes=[5,5] benchmark.cut=random", "only to a cut by class"),
        ("epochs=2 steps=5", "epochs takes the place of steps"),
        ("benchmark.fade=13", "a task has only 12 steps"),
        ("benchmark.fade=3 steps=one_pass", "steps=one_pass forbids"),
        ("benchmark.blur=0.1 tasks=1", "only one task"),
    ],
)
def test_refusals(overrides, message, refusal):
    assert message in refusal("train", *Finished.small(SPLIT, *overrides.split()))
