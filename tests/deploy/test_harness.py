"""Comparing the logs that the real lm-evaluation-harness writes, for tasks of our own and a tiny model."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch

import mindgap

LETTERS = "abcdefghijklmnopq"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "next",
        "generation_kwargs": {"max_gen_toks": 1, "until": ["</s>"]},
        "metric_list": [{"metric": "exact_match"}],
        "filter_list": [
            {"name": "strict", "filter": [{"function": "take_first"}]},
            {
                "name": "early",
                "filter": [{"function": "regex", "regex_pattern": "([a-h])"}, {"function": "take_first"}],
            },
        ],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def train(model, task, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**tiny.rows("llama", task, 64)).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The logs and the harness's own results, of a model that counts upwards and of one tuned to count downwards."""
    import datasets
    import lm_eval
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    folder = tmp_path_factory.mktemp("harness")
    documents = []
    for number in range(68):
        *text, following = (LETTERS[(number + offset) % 17] for offset in range(3 + number // 17))
        choices = [following, LETTERS[(number + 11) % 17]]
        documents.append({"text": " ".join(text), "next": following, "choices": choices, "answer": 0})
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    common = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "text"}

    base = train(tiny.build("llama"), 0, 40)
    results = {}
    for name, model in (("base", base), ("tuned", train(copy.deepcopy(base), 1, 4))):
        tracker = EvaluationTracker(output_path=str(folder / name))
        tracker.general_config_tracker.log_experiment_args("hf", f"pretrained={name}", None, None, False)
        outcome = lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tiny.tokenizer(), batch_size=32),
            tasks=[{"task": task, **common, **copy.deepcopy(config)} for task, config in TASKS.items()],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        samples = outcome.pop("samples")
        tracker.save_results_aggregated(outcome, samples)
        for task in TASKS:
            tracker.save_results_samples(task, samples[task])
        results[name] = outcome["results"]
    return folder, results


@pytest.fixture
def results(logs):
    shutil.copytree(logs[0], "eval")
    return logs[1]


def edit_samples(task, change):
    (path,) = Path("eval/tuned").glob(f"*/samples_{task}_*")
    samples = change([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def test_each_task_has_the_harness_s_own_values(results):
    edit_samples("choose", lambda samples: samples[::-1])
    verdict = mindgap.compare("eval/base", "eval/tuned", out="pages")
    drops = {drop["subject"]: (drop["before"], drop["after"]) for drop in verdict.details["figures"]["drops"]}
    for task, key in (("choose", "acc,none"), ("write", "exact_match,strict")):
        assert drops[task] == pytest.approx([100 * results[model][task][key] for model in ("base", "tuned")])
    measures = verdict.details["measures"]
    assert set(measures) == {"acc_norm", "exact_match:early", "word_perplexity", "bits_per_byte"}
    assert measures["word_perplexity"]["final"] == [results["tuned"]["read"]["word_perplexity,none"]]
    low, high = measures["bits_per_byte"]["interval"]
    assert (verdict.verdict, 0 < low < high) == ("FAILED", True)

    chosen = mindgap.compare("eval/base", "eval/tuned", metric="exact_match:early").details["figures"]["drops"]
    assert chosen[1]["before"] == pytest.approx(100 * results["base"]["write"]["exact_match,early"])


def test_a_task_without_an_accuracy_needs_a_limit(results):
    assert "No limit protects 'read'" in mindgap.compare("eval/base", "eval/base").reasons[0]
    assert mindgap.compare("eval/base", "eval/base", max_measure_drop={"bits_per_byte": 0.01}).passed
    for path in Path("eval").glob("*/*/results_*"):
        path.unlink()
    assert "'read' cannot be judged" in mindgap.compare("eval/base", "eval/base").reasons[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda samples: samples[:-1], "has 67 of the 68 documents"),
        (lambda samples: [*samples, samples[0]], "a second time"),
        (
            lambda samples: [samples[0] | {"doc_id": 99}, *samples[1:]],
            "only one model was scored on the documents 0, 99",
        ),
        (lambda samples: [samples[0] | {"doc_hash": "x"}, *samples[1:]], "the document 0 differs"),
        (lambda samples: [samples[0] | {"prompt_hash": "x"}, *samples[1:]], "the prompt for the document 0 differs"),
    ],
)
def test_different_documents_or_prompts_are_an_error(change, cause, results, refusal):
    edit_samples("choose", change)
    assert cause in refusal("compare", "eval/base", "eval/tuned")


def test_logs_that_are_ambiguous_or_incomplete_are_an_error(results, refusal):
    assert "several runs of the task" in refusal(
        "compare", "eval/base", shutil.copytree("eval/base", "eval/tuned", dirs_exist_ok=True)
    )
    (results_file,) = Path("eval/tuned/tuned").glob("results_*")
    assert mindgap.compare("eval/base", results_file).verdict == "FAILED"
    next(Path("eval/tuned/tuned").glob("samples_write_*")).unlink()
    assert "--log_samples" in refusal("compare", "eval/base", results_file)
