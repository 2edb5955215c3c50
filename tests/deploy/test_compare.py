import json
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from weeks import adopted, write_week

import mindgap
from mindgap.cli.main import run_command

LABELS = ["cat"] * 100 + ["dog"] * 100
OLD = ["dog"] * 4 + LABELS[4:]
NEW = LABELS[:100] + ["cat"] * 12 + LABELS[112:]  # gains 4 rows, and loses 12


def table(name, values, header="id,prediction", row="{0:03},{1}", order=1, encoding="utf-8"):
    lines = [row.format(*pair, pair[1].upper(), int(pair[1] == "dog")) for pair in enumerate(values)][::order]
    Path(name).write_text("\n".join([header, *lines, ""]), encoding)


@pytest.fixture
def tables():
    table("labels.csv", LABELS, "id,label")
    table("old.csv", OLD)
    table("new.csv", NEW, order=-1)


def compared(*arguments):
    code = run_command(["compare", *arguments, "--out", "cmp"])
    return code, json.loads(Path("cmp/check.json").read_text("utf-8"))


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"header": "Results\n\nID;Predicted Label", "row": "{0:03}; {2}", "encoding": "utf-16"},
        {"header": ",id,score,pred", "row": "7,{0}.0,0.9,{1}"},
        {"header": ",y_pred", "row": "{0},{1}"},
        {"header": "ticket,label", "row": "{0:03},{1}"},
    ],
    ids=["clean", "spreadsheet", "pandas", "index", "other headings"],
)
def test_rows_are_matched_by_id_in_any_form(form, tables):
    table("new.csv", NEW, order=-1, **form)
    code, result = compared("old.csv", "new.csv", "labels.csv")
    values = {name: (own["value"], own["subject"]) for name, own in result["limits"].items()}
    assert (code, values) == (
        1,
        {"max_drop": (4, "labels"), "max_class_drop": (12, "dog"), "max_flips": (6, "all tasks")},
    )
    assert compared("old.csv", "old.csv", "labels.csv")[0] == 0


@pytest.mark.parametrize(
    ("values", "form", "cause"),
    [
        (NEW[:-2], {}, "new.csv lacks 2 ids: 198, 199"),
        ([*NEW, "cat"], {}, "labels.csv lacks the id 200"),
        (NEW[:2], {"row": "7,{1}"}, "repeats the id 7"),
        (["", *NEW[1:]], {}, "no prediction for the id 000"),
        (NEW, {"row": "{0:03},{3}"}, "Use the same class names"),
        (["Cat.", *NEW[1:]], {}, "'Cat.' and 'cat' may be one class"),
        (NEW, {"header": ""}, "needs a header"),
    ],
)
def test_tables_that_do_not_match_are_refused(values, form, cause, tables, refusal):
    table("new.csv", values, **form)
    assert cause in refusal("compare", "old.csv", "new.csv", "labels.csv")
    assert not Path("comparison").exists()


def test_an_answer_that_no_label_covers_leaves_it_undecided(tables):
    table("old.csv", ["owl"] * 4 + LABELS[4:])
    table("new.csv", LABELS)
    code, result = compared("old.csv", "new.csv", "labels.csv")
    assert (code, "no test examples: 'owl'" in result["headline"]) == (3, True)


def test_a_run_against_a_checkpoint_of_another_architecture(no_figures, refusal):
    adopted()
    write_week("fresh", count=10)
    files, classes = sorted(Path("fresh").glob("*/*.png")), ["cat", "dog", "owl"]
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
    inputs = torch.stack([timm.data.create_transform(**config)(Image.open(file)) for file in files])
    model.fc.bias.data -= model(inputs).mean(dim=0).detach()
    torch.save({"state_dict": model.state_dict(), "classes": classes}, "new.pt")
    answers = mindgap.load("w0").predict(files), [classes[place] for place in model(inputs).argmax(dim=1)]
    right = [sum(name == file.parent.name for name, file in zip(own, files, strict=True)) for own in answers]
    options = ["new.model=timm/test_resnet", "new.model.pretrained=false", "model.input_size=32"]
    (found,) = compared("w0", "new.pt", "fresh", *options)[1]["figures"]["drops"]
    assert [found["right_before"], found["right_after"], found["rows"]] == [*right, 30]
    assert "no head" in refusal("compare", "w0", "new.pt", "fresh", *options, "init_classes=[]")
    scored = sum(task["rows"] for task in compared("w0", "elsewhere", "weeks")[1]["figures"]["drops"])
    assert scored == len(Path("w0/predictions.csv").read_text().splitlines()) - 1


def test_a_collapsed_model_fails_even_against_itself(tables):
    table("new.csv", ["cat"] * 200)
    assert compared("new.csv", "new.csv", "labels.csv")[0] == 1


def test_answers_are_not_taken_for_labels(tables, refusal):
    assert "The order is OLD NEW DATA" in refusal("compare", "labels.csv", "old.csv", "new.csv")
    assert "cannot be both" in refusal("compare", "old.csv", "labels.csv", "labels.csv")
