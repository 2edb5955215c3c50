"""Reading the files that lm-evaluation-harness writes with `--log_samples`.

A run of the harness leaves `results_DATE.json`, and for each task `samples_TASK_DATE.jsonl`. The latter has a line for
each document and filter, with that document's value of each metric.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mindgap.support.console import shorten
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import json_objects, read_text

MAX_ANSWER_CHARACTERS = 200
_DATE = r"\d{4}-\d\d-\d\dT[\d.-]+"
_SAMPLES_FILE = re.compile(rf"samples_(?P<task>.+)_(?P<date>{_DATE})\.jsonl")
_RESULTS_FILE = re.compile(rf".+_(?P<date>{_DATE})\.json")
_REQUIRED_KEYS = {"doc_id", "target", "arguments", "filtered_resps", "doc_hash", "prompt_hash", "target_hash"}
_OTHER_KEYS = {"doc", "resps", "filter", "metrics"}


class Document(NamedTuple):
    """One test example. A guess is right with the probability `chance`."""

    content_hash: str
    prompt_hash: str
    chance: float
    target: str
    answer: str


class MetricKey(NamedTuple):
    """A metric, with the filter that extracted the answers which it scores."""

    metric: str
    filter: str


@dataclass
class TaskLog:
    """One model's results on one task.

    Attributes:
        path: The file of samples.
        documents: The documents by their ids.
        values: Each metric's value for each document, by the document's id. Not every value is a number.
        totals: Each metric's value for the whole task, as the harness computed it. Empty without the results file.
        higher_is_better: The direction of each metric by its name. Empty without the results file.
    """

    path: Path
    documents: dict[str, Document] = field(default_factory=dict)
    values: dict[MetricKey, dict[str, Any]] = field(default_factory=dict)
    totals: dict[MetricKey, float] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)


def is_harness_output(path: Path) -> bool:
    """Return whether the path is a file that the harness wrote, or a folder with such files."""
    if path.is_dir():
        return not (path / "run.json").exists() and any(map(is_harness_output, _files_within(path)))
    return bool(_SAMPLES_FILE.fullmatch(path.name) or _RESULTS_FILE.fullmatch(path.name))


def read_harness_logs(path: Path) -> dict[str, TaskLog]:
    """Return the log of each task, from a folder, a results file or one file of samples."""
    if path.is_dir():
        files = _files_within(path)
    elif results_name := _RESULTS_FILE.fullmatch(path.name):
        files = [path, *sorted(path.parent.glob(f"samples_*_{results_name['date']}.jsonl"))]
    else:
        files = [path]

    logs: dict[str, TaskLog] = {}
    for file in files:
        if samples_name := _SAMPLES_FILE.fullmatch(file.name):
            task = samples_name["task"]
            if task in logs:
                raise UserError(
                    f"{path} has several runs of the task {task}: {logs[task].path.relative_to(path)} and "
                    f"{file.relative_to(path)}. Give the results file of the run that you mean."
                )
            logs[task] = _read_samples(file)
            for results_file in file.parent.glob(f"*_{samples_name['date']}.json"):
                _add_results(logs[task], task, results_file)

    logged_tasks = [
        task for file in files if _RESULTS_FILE.fullmatch(file.name) for task in _read_json(file)["n-samples"]
    ]
    if missing := [task for task in logged_tasks if task not in logs]:
        raise UserError(f"{path} has no samples of the task {missing[0]}. Run the harness with --log_samples.")
    return logs


def _files_within(folder: Path) -> list[Path]:
    """Return the JSON files in a folder and in its sub-folders. The harness makes a sub-folder for each model."""
    return sorted(path for pattern in ("*.json*", "*/*.json*") for path in folder.glob(pattern) if path.is_file())


def _read_samples(path: Path) -> TaskLog:
    """Read a file of samples, and keep only what the comparison needs of each."""
    log = TaskLog(path)
    for line_number, sample in json_objects(path):
        if missing := _REQUIRED_KEYS - sample.keys():
            raise UserError(
                f"{path}, line {line_number}: {min(missing)} is missing. Log it with lm_eval 0.4.3 or later."
            )
        document_id = str(sample["doc_id"])
        if document_id not in log.documents:
            log.documents[document_id] = _to_document(sample)
        for metric in sample.get("metrics") or [key for key in sample if key not in _REQUIRED_KEYS | _OTHER_KEYS]:
            values = log.values.setdefault(MetricKey(metric, sample.get("filter", "none")), {})
            if document_id in values:
                raise UserError(f"{path}, line {line_number}: the document {document_id} is there a second time.")
            values[document_id] = sample.get(metric)
    if not log.documents:
        raise UserError(f"{path} has no samples.")
    return log


def _to_document(sample: dict[str, Any]) -> Document:
    """Return a sample's hashes, and its target and answer in words."""
    responses = sample["filtered_resps"]
    target = str(sample["target"])
    answer = str(responses[0]) if responses else ""
    chance = 0.0
    # A multiple-choice task has a request for each choice, whose response is a log-likelihood and a flag.
    if len(responses) > 1 and all(isinstance(response, list) for response in responses):
        requests = list(sample["arguments"].values())
        choices = [str(request["arg_1"]).strip() for request in requests]
        likelihoods = [float(response[0]) for response in responses]
        answer = choices[likelihoods.index(max(likelihoods))]
        if target.isdigit() and int(target) < len(choices):
            target = choices[int(target)]
        chance = 1 / len(choices)
    content_hash = sample["doc_hash"] + sample["target_hash"]
    target, answer = (shorten(text, MAX_ANSWER_CHARACTERS) for text in (target, answer))
    return Document(content_hash, sample["prompt_hash"], chance, target, answer)


def _add_results(log: TaskLog, task: str, path: Path) -> None:
    """Add the harness's own totals to a task's log, and raise if the log has fewer documents than were scored."""
    results = _read_json(path)
    expected = results["n-samples"].get(task, {}).get("effective", 0)
    if len(log.documents) < expected:
        raise UserError(f"{log.path} has {len(log.documents)} of the {expected} documents that were scored.")
    log.higher_is_better = results.get("higher_is_better", {}).get(task, {})
    for key in log.values:
        total = results["results"].get(task, {}).get(f"{key.metric},{key.filter}")
        if isinstance(total, int | float):
            log.totals[key] = total


def _read_json(path: Path) -> dict[str, Any]:
    """Return the contents of a results file."""
    try:
        results = json.loads(read_text(path))
        if not {"results", "n-samples"} <= set(results):
            raise ValueError("it has no results")
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read as the harness's results: {error}.") from error
    return results
