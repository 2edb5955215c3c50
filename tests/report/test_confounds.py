from pathlib import Path

import pytest
from report.made_up import write_run

from mindgap.report.contents import Report


def notes(*runs):
    for overrides in runs:
        write_run(overrides)
    return Report([Path("runs")]).notes


def test_strategies_with_unequal_memories():
    assert notes("strategy=er", "strategy=ace", "strategy=aar memory_size=50") == [
        "On rotated_mnist, the run groups also differ in memory_size, which can affect results. "
        "With memory_size=50: aar memory_size=50. With memory_size=2000: ace, er."
    ]


def test_a_difference_behind_the_one_that_the_labels_show():
    (note,) = notes("strategy=angular scale=5", "strategy=angular scale=10 precision=bf16-mixed")
    assert note.endswith(
        "With precision=32-true: angular scale=5. With precision=bf16-mixed: angular scale=10 precision=bf16-mixed."
    )


def test_only_the_differing_arguments_of_a_model_are_named():
    (note,) = notes("strategy=er", "strategy=aar model.hidden=[8]")
    assert note.endswith("With model.hidden=[8]: aar model.hidden=[8]. With model.hidden=[400,400]: er.")


@pytest.mark.parametrize(
    "runs",
    [
        ["strategy=er", "strategy=steady", "strategy=lpr", "strategy=joint", "strategy=ncm"],
        ["strategy=er memory_size=50", "strategy=er memory_size=60", "strategy=er memory_size=70"],
        ["strategy=er model=mlp", "strategy=er model=resnet18"],
    ],
)
def test_no_note_on_what_a_strategy_or_a_label_says(runs):
    assert not [note for note in notes(*runs) if "also differ" in note]
