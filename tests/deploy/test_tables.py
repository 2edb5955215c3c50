"""Comparing tables: which columns are read, and what is measured on them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap
from sklearn import metrics

import mindgap
from mindgap.cli.main import run_command

CLASSES = np.array(["kettle", "lamp", "mug", "stool"])
COUNT = 600


def models(seed=0, new_skill=0.5):
    """Labels, and the predictions of a good old model and of a new one that keeps `new_skill` of them."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASSES, COUNT)
    old = np.where(rng.random(COUNT) < 0.85, labels, rng.choice(CLASSES, COUNT))
    return labels, old, np.where(rng.random(COUNT) < new_skill, old, rng.choice(CLASSES, COUNT))


def frames(labels, old, new, heading="prediction"):
    ids = [f"shot{number:03}" for number in range(len(labels))]
    columns = (heading, old), (heading, new), ("label", labels)
    return [pd.DataFrame({"id": ids, name: list(values)}) for name, values in columns]


def save(tables, suffix="csv", **options):
    paths = [f"{name}.{suffix}" for name in ("old", "new", "labels")[: len(tables)]]
    for table, path in zip(tables, paths, strict=True):
        if suffix == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{suffix}")(path, **{"index": False} | options)
    return paths


def counts(verdict):
    flips = verdict.details["limits"]["max_flips"]
    return flips["right_before"], flips["right_after"]


def error_of(*tables, **options):
    with pytest.raises(mindgap.UserError) as error:
        mindgap.compare(*tables, **options)
    assert len(str(error.value)) < 600
    return str(error.value)


def damage(table, rng):
    """Do to a table one of the things that people do."""
    column = rng.choice(table.columns)
    kind = rng.integers(9)
    if kind == 0:
        names = ["top1", "model_output", "pred_idx", "label", "y", "target", "class", "answer", "id", "image_name"]
        return table.rename(columns={column: rng.choice([name for name in names if name not in table])})
    if kind == 1:
        return table[rng.permutation(table.columns)]
    if kind == 2:
        return table.assign(**{f"{column}{rng.choice(['.1', '_x', '_copy'])}": table[column]})
    if kind == 3:
        return table.sample(frac=1, random_state=rng).reset_index(drop=True)
    if kind == 4:
        return table.assign(**{str(rng.choice(["index", "Unnamed: 0", "row", "id_2"])): range(len(table))})
    if kind == 5:
        return table.assign(confidence=rng.random(len(table)), country=rng.choice(["FR", "US"], len(table)))
    if kind == 6 and "id" in table and table["id"].astype(str).str.isdigit().all():
        return table.assign(
            id=table["id"].astype(float) if rng.random() < 0.5 else table["id"].astype(str).str.zfill(6)
        )
    if kind == 7:
        return table.assign(latency=rng.integers(10**6, size=len(table)))
    return table


def damaged_verdict(seed, new_skill):
    rng = np.random.default_rng(seed)
    labels, old, new = models(seed, new_skill)
    tables = [table.assign(id=range(100, 100 + COUNT)) for table in frames(labels, old, new)]
    if seed % 2:  # The models' tables repeat the labels.
        heading = str(rng.choice(["label", "truth", "category", "y"]))
        tables[:2] = [table.assign(**{heading: labels}) for table in tables[:2]]
        tables = tables[: rng.integers(2, 4)]
    for _ in range(rng.integers(1, 4)):
        damage_seed = rng.integers(10**6)
        is_damaged = rng.random(len(tables)) < 0.7  # One script often writes several of the tables.
        tables = [
            damage(table, np.random.default_rng(damage_seed)) if flag else table
            for table, flag in zip(tables, is_damaged, strict=True)
        ]
    try:
        verdict = mindgap.compare(*save(tables, index=seed % 3 == 0))
    except mindgap.UserError:
        return None
    assert counts(verdict) == ((old == labels).sum(), (new == labels).sum()), seed
    return verdict.verdict


@pytest.mark.parametrize(("new_skill", "expected"), [(0.5, "FAILED"), (1, "PASSED")])
def test_damaged_tables_give_the_same_verdict_or_none(new_skill, expected):
    verdicts = [damaged_verdict(seed, new_skill) for seed in range(80)]
    assert set(verdicts) == {expected, None}
    assert verdicts.count(expected) > 40


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_named_columns_are_read_in_every_format(suffix):
    labels, old, new = models()
    ids = np.arange(COUNT)
    tables = [
        pd.DataFrame({"photo": ids, "shop": ids + 7, "top1": values, "top2": labels, "species": labels})
        for values in (old, new)
    ]
    tables[1] = tables[1][::-1]
    paths = save(tables, suffix)
    assert "--id" in error_of(*paths, label="species", prediction="top1")
    assert "--prediction" in error_of(*paths, label="species", id="photo")
    verdict = mindgap.compare(*paths, id="photo", prediction="top1", label="species")
    assert counts(verdict) == ((old == labels).sum(), (new == labels).sum())
    assert (
        "ids from 'photo'; predictions from 'top1'; labels from 'species'. Ignored: 'shop', 'top2'." in verdict.markdown
    )
    assert "may be a copy" in error_of(*paths, id="photo", prediction="top2", label="species")
    assert "cannot be both" in error_of(*paths, id="photo", prediction="species", label="species")


def test_one_table_can_hold_both_models():
    labels, old, new = models()
    table = pd.DataFrame({"label": labels, "v1": old, "v2": new})
    assert counts(mindgap.compare(table, table, prediction="v1,v2")) == ((old == labels).sum(), (new == labels).sum())


@pytest.mark.parametrize("heading", ["pred_idx", "predict", "model_output", "top1"])
def test_the_labels_are_never_taken_for_the_predictions(heading):
    labels, old, new = models()
    old_table, new_table, label_table = frames(labels, old, new, heading)
    tables = [old_table.assign(label=labels), new_table.assign(label=labels)]
    expected = (old == labels).sum(), (new == labels).sum()
    assert counts(mindgap.compare(*tables)) == expected
    if heading.startswith("pred"):
        assert counts(mindgap.compare(*tables, label_table)) == expected
    else:
        assert "--prediction" in error_of(*tables, label_table)
    assert "may be a copy" in error_of(*(table.drop(columns=heading) for table in tables), label_table)


def test_a_row_number_is_not_an_id_where_names_disagree():
    labels, old, new = models()
    tables = [table.rename(columns={"id": "image_name"}) for table in frames(labels, old, new)]
    tables[0] = tables[0][::-1].reset_index(drop=True)
    assert counts(mindgap.compare(*save(tables, index=True))) == ((old == labels).sum(), (new == labels).sum())
    assert "--id" in error_of(*(table.assign(id=range(COUNT)) for table in tables))
    assert "--id" in error_of(*tables[:2], tables[2][["label"]])
    unnamed = [pd.DataFrame({"label": labels, "prediction": values}) for values in (old, new)]
    assert "The labels differ" in error_of(*save([unnamed[0], unnamed[1][::-1]]))


def test_a_slice_fails_although_the_whole_is_as_good():
    labels, old, _ = models()
    country = np.repeat(["FR", "fr", "US"], [30, 10, COUNT - 40])
    new = old.copy()
    new[np.flatnonzero(old == labels)[:14]] = "other"
    new[new == "other"] = np.where(labels[new == "other"] == "mug", "lamp", "mug")
    repaired = np.flatnonzero(old != labels)[-14:]
    new[repaired] = labels[repaired]
    old_table, new_table, label_table = frames(labels, old, new)
    tables = old_table, new_table, label_table.assign(country=country)
    unsliced = mindgap.compare(*tables)
    assert (unsliced.verdict, "Ignored: 'country'" in unsliced.markdown) == ("PASSED", True)
    assert (
        mindgap.compare(*tables, slice="country")
        .reasons[0]
        .startswith("Accuracy on slice 'country=FR' dropped by 35.00 points")
    )
    assert mindgap.compare(*tables, slice=["country"], max_slice_drop=35).passed
    assert "no table has such a column" in error_of(*tables, slice="region")
    assert "there are no slices" in error_of(*tables, max_slice_drop=2)


def fraud(false_alarms):
    """10,000 payments, of which 100 are fraud. The model finds 80, and raises some false alarms."""
    return pd.DataFrame(
        {"label": np.arange(10_000) < 100, "prediction": np.isin(range(10_000), range(20, 100 + false_alarms)) * 1}
    )


def test_a_rare_class_fails_on_its_precision():
    (reason,) = mindgap.compare(fraud(20), fraud(90)).reasons
    assert reason.startswith("Precision on class 'True' dropped by 32.94 points (from 80 right of 100 predictions")
    assert mindgap.compare(fraud(20), fraud(20)).passed


def test_a_model_that_rarely_predicts_a_rare_class_has_not_collapsed():
    table = pd.DataFrame({"label": np.arange(1000) < 60, "prediction": np.arange(1000) < 45})
    assert mindgap.compare(table, table).passed
    assert "one class for nearly all" in mindgap.compare(table, table.assign(prediction=False)).reasons[0]


def test_a_pass_needs_positive_evidence():
    labels = np.repeat([0, 1, 2], [8, 1000, 1000])
    old = np.where(np.arange(len(labels)) < 4, 1, labels)
    assert "much worse" in mindgap.compare(*frames(labels, old, np.maximum(labels, 1))).reasons[0]
    shifted = (labels + 1) % 3
    verdict = mindgap.compare(*frames(labels, shifted, shifted))
    assert (verdict.exit_code, "not clearly better than guessing" in verdict.reasons[0]) == (3, True)
    assert mindgap.compare(*frames(labels, shifted, shifted), allow_undecided=True)
    limits_off = {"max_drop": "off", "max_class_drop": "off", "max_flips": "off"}
    assert mindgap.compare(*frames(labels, old, old), **limits_off).verdict == "UNDECIDED"


def test_new_classes_do_not_dilute_the_flips():
    labels = np.repeat([0, 1, 2], [240, 240, 120])
    old = np.where(labels == 2, 0, labels)
    new = np.where(np.arange(600) < 17, 1, labels)
    flips = mindgap.compare(*frames(labels, old, new)).details["limits"]["max_flips"]
    assert (flips["rows"], round(flips["value"], 2), flips["passed"]) == (480, 3.54, False)


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr("mindgap.deploy.gate.table_measures._resamples_for", lambda _: 4)


def scored(class_count, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=500)
    logits = 2 * np.eye(class_count)[labels] + rng.normal(size=(500, class_count))
    old, new = np.exp(logits), np.exp(logits + rng.normal(size=logits.shape))
    return labels, old / old.sum(1, keepdims=True), new / new.sum(1, keepdims=True)


@pytest.mark.parametrize("form", ["binary", "columns", "lists"])
def test_metrics_are_those_of_scikit_learn(form, few_resamples):
    labels, *probabilities = scored(2 if form == "binary" else 3)
    make_columns = {
        "binary": lambda values: {"p": values[:, 1]},
        "columns": lambda values: {f"p_{index}": values[:, index] for index in (2, 0, 1)},
        "lists": lambda values: {"p": list(values)},
    }[form]
    tables = [pd.DataFrame({"y": labels, **make_columns(values)}) for values in probabilities]
    names = "precision,recall,f1,auroc,average_precision,log_loss"
    paths = save(tables, "parquet")
    measures = mindgap.compare(*paths, score="p_*" if form == "columns" else "p", metric=names).details["measures"]
    for key, values in zip(("before", "final"), probabilities, strict=True):
        average = "binary" if form == "binary" else "macro"
        ranked = values[:, 1] if form == "binary" else values
        expected = [
            *metrics.precision_recall_fscore_support(labels, values.argmax(1), average=average)[:3],
            metrics.roc_auc_score(labels, ranked, multi_class="ovr"),
            metrics.average_precision_score(labels, ranked),
            metrics.log_loss(labels, values),
        ]
        assert [measures[name][key][0] for name in names.split(",")] == pytest.approx(expected)


def test_scores_are_named_and_limited(few_resamples):
    labels, old, new = scored(2)
    names = np.array(["fine", "fraud"])[labels]
    tables = frames(names, old[:, 1], new[:, 1])
    assert "--score prediction" in error_of(*tables)
    assert "--positive" in error_of(*tables, score="prediction")
    assert "needs scores" in error_of(*tables, metric="auroc")
    only_auroc = {"max_drop": "off", "max_class_drop": "off", "max_flips": "off"}
    tables = frames(names, old[:, 1], new[:, 1], "p_fraud")
    drop = metrics.roc_auc_score(labels, old[:, 1]) - metrics.roc_auc_score(labels, new[:, 1])
    for limit, passed in ((drop - 1e-4, False), (drop + 1e-4, True)):
        assert (
            mindgap.compare(*tables, score="p_fraud", max_measure_drop={"auroc": limit}, **only_auroc).passed == passed
        )
    assert "is a fraction" in error_of(*tables, score="p_fraud", max_measure_drop={"auroc": 1})
    at_threshold = mindgap.compare(*tables, score="p_fraud", threshold=0.8)
    assert counts(at_threshold)[1] == ((new[:, 1] >= 0.8) == labels).sum()
    assert "--threshold" in error_of(*frames(labels, old[:, 1] - 1, new[:, 1] - 1, "logit"), score="logit")


@pytest.mark.parametrize("count", [300, 8000])
def test_a_regression_has_a_paired_interval(count):
    rng = np.random.default_rng(0)
    labels = rng.normal(50, 10, count)
    old = labels + rng.normal(size=count)
    new = old + rng.normal(0, 0.5, count)
    tables = frames(labels, old, new)
    assert "--metric mae" in error_of(*tables)
    assert "No limit protects" in mindgap.compare(*tables, metric="mae,rmse").reasons[0]
    verdict = mindgap.compare(*save(tables, sep=";", decimal=","), metric="rmse", max_measure_drop={"mae": 0.2})
    measures = verdict.details["measures"]
    differences = np.abs(new - labels) - np.abs(old - labels)
    assert verdict.passed
    assert measures["rmse"]["final"] == pytest.approx([np.sqrt(np.mean((new - labels) ** 2))])
    assert measures["mae"]["final_drop"] == pytest.approx(differences.mean())
    low, high = bootstrap([differences], np.mean, n_resamples=1000, method="basic", rng=rng).confidence_interval
    assert measures["mae"]["interval"] == pytest.approx([low, high], abs=0.1 * (high - low))
    assert not mindgap.compare(*tables, max_measure_drop={"mae": 0.02})


def test_a_regression_fails_on_one_slice():
    rng = np.random.default_rng(0)
    labels = rng.normal(50, 10, 2000)
    old = labels + rng.normal(size=2000)
    old_table, new_table, label_table = frames(labels, old, old + 3 * (np.arange(2000) < 50))
    tables = old_table, new_table, label_table.assign(city=np.where(np.arange(2000) < 50, "Oslo", "Rome"))
    assert mindgap.compare(*tables, max_measure_drop={"mae": 0.1})
    (reason,) = mindgap.compare(*tables, slice="city", max_measure_drop={"mae": 0.1}).reasons
    assert reason.startswith("On slice 'city=Oslo', mae got worse")
    assert "no finite number for the id shot003" in error_of(
        old_table, new_table.assign(prediction=np.where(np.arange(2000) == 3, np.nan, old)), label_table, metric="mae"
    )


def test_free_answers_are_right_or_wrong():
    labels = np.arange(400) * 7
    old = np.where(np.arange(400) % 5 == 0, labels + 1, labels).astype(float)
    new = [f"Let me think. {'So ' * 500}{label}" if label % 3 == 0 else str(label) for label in labels]
    new[1] = ""
    tables = frames(labels, old, new)
    assert "--metric exact_match" in error_of(*frames(labels, old, old))
    assert "--metric exact_match" in error_of(*frames(labels, old, [answer or "?" for answer in new]))
    assert counts(mindgap.compare(*tables, metric="exact_match")) == (320, 265)
    assert mindgap.compare(*frames(labels, old, old), metric="exact_match").passed


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "numpy", "flags", "separator"])
def test_several_labels_are_judged_one_by_one(form):
    rng = np.random.default_rng(0)
    truth = rng.random((COUNT, 4)) < 0.4
    old = truth ^ (rng.random(truth.shape) < 0.03)
    new = old & ((np.arange(4) != 2) | (rng.random(truth.shape) < 0.5))  # It misses half of the mugs.

    def cells(flags):
        lists = [rng.permutation(CLASSES[row]) for row in flags]
        if form == "flags":
            return (flags * 1).tolist()
        if form == "separator":
            return ["|".join(names) for names in lists]
        return lists if form == "numpy" else [names.tolist() for names in lists]

    paths = save(frames(cells(truth), cells(old), cells(new)), form if form in ("jsonl", "parquet") else "csv")
    if form == "separator":
        assert "--separator '|'" in error_of(*paths)
    details = mindgap.compare(*paths, metric="f1", separator="|" if form == "separator" else None).details
    worst = details["limits"]["max_class_drop"]
    recall_drop = 100 * (old[truth[:, 2], 2].mean() - new[truth[:, 2], 2].mean())
    assert (worst["subject"], worst["value"]) == ("2" if form == "flags" else "mug", pytest.approx(recall_drop))
    assert details["limits"]["max_drop"]["right_after"] == (new == truth).all(axis=1).sum()
    assert details["measures"]["f1"]["final"] == pytest.approx([metrics.f1_score(truth, new, average="macro")])


def test_a_top_k_list_is_not_several_labels():
    labels, old, new = models()
    assert "top-k" in error_of(*frames(labels, [[name, "mug"] for name in old], [[name, "mug"] for name in new]))


def test_only_the_needed_columns_are_read_in_full(monkeypatch):
    from mindgap.support import spreadsheet

    widths = []
    build = spreadsheet._build_frame
    monkeypatch.setattr("mindgap.deploy.gate.inputs.sources.PREVIEW_ROWS", 50)
    monkeypatch.setattr(
        spreadsheet, "_build_frame", lambda lines, cells: widths.append(len(cells)) or build(lines, cells)
    )
    extra = {f"p{index}": np.random.default_rng(index).random(COUNT) for index in range(20)}
    mindgap.compare(*save([table.assign(**extra) for table in frames(*models())]))
    assert max(widths) == 2 * COUNT


def test_the_command_passes_its_flags_on(capsys, few_resamples):
    labels, old, new = scored(2)
    tables = [
        pd.DataFrame({"n": range(500), "y": labels, "p": values[:, 0], "shop": labels, "os": 1})
        for values in (old, new)
    ]
    flags = (
        "--id n --label y --score p --positive 0 --threshold 0.4 --slice shop,os --metric recall --max-slice-drop 99"
    )
    assert run_command(["compare", *save(tables), *flags.split(), "--max-measure-drop", "auroc=0.01,f1=0.5"]) == 1
    result = json.loads(Path("comparison/check.json").read_text("utf-8"))
    assert {name: measure["passed"] for name, measure in result["measures"].items()} == {
        "recall": True,
        "auroc": False,
        "f1": True,
    }
    assert result["measures"]["recall"]["final"] == pytest.approx([(new[labels == 0, 0] >= 0.4).mean()])
    assert (len(result["figures"]["slice_drops"]), result["limits"]["max_slice_drop"]["limit"]) == (3, 99)
    assert capsys.readouterr().out.startswith("FAILED: There are")


def test_the_interval_of_recall_is_that_of_a_paired_proportion():
    labels, old, new = (values == "mug" for values in models(new_skill=0.8))
    measure = mindgap.compare(*frames(labels, old, new), metric="recall").details["measures"]["recall"]
    differences = 1.0 * old[labels] - new[labels]
    half_width = 1.96 * differences.std() / np.sqrt(labels.sum())
    assert measure["interval"] == pytest.approx(
        differences.mean() + np.array([-1, 1]) * half_width, abs=0.15 * half_width
    )


def table_of(labels, **columns):
    return pd.DataFrame({"label": labels, **columns})


@pytest.mark.parametrize("last", ["fraud", "dispute"])
def test_a_class_that_the_old_model_never_predicts_hides_no_drop_in_precision(last):
    labels = ["ok"] * 1700 + ["fraud"] * 100 + ["dispute"] * 200
    old = ["ok"] * 1700 + ["fraud"] * 90 + ["ok"] * 210
    (reason,) = mindgap.compare(
        table_of(labels, pred=old), table_of(labels, pred=old[:1800] + ["fraud"] * 199 + [last])
    ).reasons
    assert reason.startswith("Precision on class 'fraud' dropped by 68.")


def test_a_score_has_to_be_that_of_the_positive_class(few_resamples):
    labels, old, _ = scored(2)
    for score in (old[:, 0], old.max(1)):
        table = table_of(labels, pred=old.argmax(1), s=score)
        assert "Give the score of the positive class" in error_of(table, table, score="s")
        assert mindgap.compare(*[table.drop(columns="pred")] * 2, score="s").verdict == "UNDECIDED"
    assert "--positive" in error_of(*[table_of(labels + 1, s=old[:, 1])] * 2, score="s")
    assert "a copy of the labels" in error_of(*[table_of(labels, s=labels)] * 2, score="s")
    rare = table_of(labels, s=old[:, 1] / 10)
    assert "--threshold" in mindgap.compare(rare, rare, score="s").reasons[0]
    assert mindgap.compare(rare, rare, score="s", max_measure_drop={"auroc": 0.01}).passed


def test_a_pattern_takes_only_scores(few_resamples):
    labels, old, new = scored(3)
    expected = (old.argmax(1) == labels).sum(), (new.argmax(1) == labels).sum()
    tables = [pd.DataFrame(values).assign(label=labels, pred=values.argmax(1)) for values in (old, new)]
    assert counts(mindgap.compare(*tables, score="*")) == expected
    assert "'max'" in error_of(*(table.assign(max=old.max(1)) for table in tables), score="*")
    one_hot = [pd.DataFrame(values).assign(label=list(np.eye(3)[labels])) for values in (old, new)]
    assert counts(mindgap.compare(*one_hot, score="*")) == expected


def test_tags_of_tokens_are_not_a_set():
    tags = [["O", "PER", "O", "LOC"], ["LOC", "O", "O"]] * 100
    assert "a sequence" in error_of(table_of(tags, pred=tags), table_of(tags, pred=[row[::-1] for row in tags]))


def test_a_tiny_slice_that_got_far_worse_is_undecided():
    labels = np.linspace(0, 100, 2000)
    old = table_of(labels, pred=(labels + 1)[:, None].tolist(), shop=np.arange(2000) < 4)
    new = old.assign(pred=labels + 1 + np.r_[100, 3, 500, 20, np.zeros(1996)])
    verdict = mindgap.compare(old, new, slice="shop", max_measure_drop={"mae": 1})
    assert (verdict.verdict, "'shop=True'" in verdict.reasons[-1]) == ("UNDECIDED", True)


def test_a_limit_on_a_metric_protects_a_rare_class_in_a_slice():
    rows = np.arange(30_000)
    old = table_of(rows % 30 == 0, pred=rows % 60 == 0, country=np.where(rows < 1200, "FR", "US"))
    new = old.assign(pred=old["pred"] & (rows >= 1200))
    (reason,) = mindgap.compare(old, new, slice="country", max_measure_drop={"recall": 0.05}).reasons
    assert reason.startswith("On slice 'country=FR', recall got worse by 0.5 ")


def test_minus_one_is_not_one():
    table = table_of([-1, 1] * 200, pred=[-1, 1] * 195 + [1] * 10)
    assert counts(mindgap.compare(table, table, metric="recall")) == (395, 395)


def test_ids_come_from_a_multi_index_or_from_row_numbers_beside_repeated_texts():
    labels, old, new = models()
    expected = (old == labels).sum(), (new == labels).sum()
    index = pd.MultiIndex.from_product([range(30), range(20)], names=["user", "day"])
    tables = [table_of(labels, pred=values).set_index(index) for values in (old, new)]
    assert counts(mindgap.compare(tables[0], tables[1][::-1])) == expected
    texts = [f"text {number % 595}" for number in range(COUNT)]
    tables = [table_of(labels, pred=values, text=texts, idx=range(COUNT)) for values in (old, new)]
    assert counts(mindgap.compare(*save([tables[0], tables[1][::-1]]))) == expected
