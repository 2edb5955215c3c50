"""All that can be known of a run before torch is imported: its data, its tasks and its description."""

import glob
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from mindgap.config.composer import Composer, Request
from mindgap.config.settings import Settings
from mindgap.data.dataset import Dataset
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import TaskSequence, cut_into_tasks
from mindgap.run import fingerprints
from mindgap.run.earlier import init_description, init_files
from mindgap.run.results import SAMPLE_WARNING
from mindgap.store.folder import RunFolder
from mindgap.store.identity import digest, identity, run_name, settings
from mindgap.store.summary import Description, describe
from mindgap.support.errors import UserError
from mindgap.support.process import data_root


@dataclass(frozen=True)
class Plan:
    request: Request
    sequence: TaskSequence
    description: Description
    notes: list[str]  # what the user should know before it starts
    checkpoint: Path | None = None  # that it goes on from

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def steps(self) -> list[int]:
        return self.description["steps"]


def task_name(data: Path) -> str:
    return data.name if data.is_dir() else data.stem


def plan_of(request: Request, sequence: TaskSequence, data_fingerprint: str, split: str) -> Plan:
    settings, config, dataset, notes = request.settings, request.settings.config, sequence.dataset, list(sequence.notes)
    if settings.augment and dataset.inputs.ndim != 4:
        raise UserError("augment=true needs images, but the data are feature vectors.")
    if dataset.sample_reason:
        notes.append(f"Using a {SAMPLE_WARNING}. {dataset.sample_reason}")
    if request.presets:
        notes.append(f"{settings.choices['strategy']} chose {' '.join(request.presets)}. Your own settings win.")
    description = describe(
        id=uuid.uuid4().hex[:12],
        strategy=settings.choices["strategy"],
        benchmark=settings.choices["benchmark"] + ("_sample" if dataset.sample_reason else ""),
        sample=bool(dataset.sample_reason),
        seed=settings.seed,
        steps=settings.steps_per_task([len(task.train) for task in sequence.tasks]),
        task_names=[task.name for task in sequence.tasks],
        classes=dataset.classes,
        rows=len(dataset.labels),
        split=split,
        presets=request.presets,
        explicit=request.explicit,
        config=config,
        fingerprints={
            "data": data_fingerprint,
            "code": fingerprints.own_code(),
            "user_code": fingerprints.user_code(config),
            "init": fingerprints.files_digest(files) if (files := init_files(settings)) else None,
        },
    )
    if request.wishes.defaults:
        description["defaults"] = request.wishes.defaults
    return Plan(request, sequence, description, notes)


def as_it_began(composer: Composer, request: Request, earlier: Description | None) -> Request:
    """The request under the defaults that `earlier` began with, if that makes it the same run."""
    if earlier and (defaults := earlier.get("defaults")):
        with suppress(UserError):
            then = composer.request(replace(request.wishes, defaults=defaults))
            if settings(then.settings.config) == settings(earlier["config"]):
                return then
    return request


class Planner:
    """Keeps the latest data sets, so that a sweep's jobs are planned from one reading."""

    def __init__(self) -> None:
        self._key: object = None
        self._description = cache(RunFolder.description)  # every job of a sweep looks at its neighbours

    def place(self, composer: Composer, request: Request, folder: Path) -> tuple[Plan, RunFolder]:
        """The plan, and its folder. Where that has its default name and is new, the run may lie beside it under
        another name, from before its data moved or a default changed."""
        asked, config = RunFolder(folder), request.settings.config
        earlier = asked.description()
        if not earlier and folder.as_posix().endswith(run_name(config)):
            pattern = f"{glob.escape(config['choices']['strategy'])}_*seed{config['seed']}_*"
            for beside in map(RunFolder, sorted(folder.parent.glob(pattern))):
                with suppress(UserError):  # a damaged neighbour is no concern of this run
                    other = self._description(beside)
                    then = as_it_began(composer, request, other)
                    if other and settings(other["config"]) == settings(then.settings.config):
                        as_there = self.plan(then, other)
                        if identity(as_there.description) == identity(other):
                            return as_there, beside
        return self.plan(as_it_began(composer, request, earlier), earlier), asked

    def plan(self, request: Request, earlier: Description | None = None) -> Plan:
        """Unless `data.split` says otherwise, data that `earlier` or the `init` run has used keep that run's split."""
        data, init = request.settings.data, init_description(request.settings.init)
        plan = self._plan(request, data.split or "stable")
        if request.settings.benchmark.source != "folder":
            return plan
        for run in (earlier, init):
            if run and not data.split and run.get("split") == "shuffled":
                as_then = self._plan(request, "shuffled")
                if as_then.description["fingerprints"]["data"] == run["fingerprints"]["data"]:
                    plan = as_then
                    break
        if init and self._may_score_trained_rows(plan, init):
            plan.notes.append(
                f"{request.settings.init} held out its test rows by another rule, so rows that it trained on may be "
                "scored here, and an old task's drop may be overstated. Give the data a test split of their own."
            )
        return plan

    def _may_score_trained_rows(self, plan: Plan, init: Description) -> bool:
        then, now = init["config"], plan.description
        if then.get("benchmark", {}).get("source") != "folder":
            return False
        same_rule = (init.get("split"), then["data"]["test_share"]) == ("stable", plan.settings.data.test_share)
        same_data = init["fingerprints"]["data"] == now["fingerprints"]["data"]
        return plan.sequence.dataset.held_out and not same_data and not (same_rule and now["split"] == "stable")

    def _plan(self, request: Request, split: str) -> Plan:
        split = split if request.settings.benchmark.source == "folder" else "shuffled"  # the papers' sets do not grow
        return plan_of(request, *self.tasks(request.settings, split), split)

    def tasks(self, settings: Settings, split: str) -> tuple[TaskSequence, str]:
        """With the fingerprint of their data."""
        benchmark, data = settings.benchmark, settings.data
        dataset, data_fingerprint = self._dataset(settings, split)
        if settings.steps == 0 and benchmark.cut == "auto" and not benchmark.task_count and dataset.domains is None:
            # An adopted model learned these data at once, so they are one task, not several groups of classes.
            dataset = replace(
                dataset, domains=np.zeros_like(dataset.labels), domain_names=[task_name(Path(data.path or ""))]
            )
        sequence = cut_into_tasks(
            dataset,
            benchmark.cut,
            seed=settings.seed,
            task_count=benchmark.task_count,
            angles=benchmark.angles,
            order=[str(name) for name in benchmark.order] if benchmark.order else None,
            shuffle_classes=benchmark.shuffle_classes,
            first=settings.tasks,
            validation=data.validation,
            split=split,
        )
        if data.validation and split == "stable":  # the data's own fingerprint does not tell the validation rows
            data_fingerprint = digest([data_fingerprint, split], 16)
        return sequence, data_fingerprint

    def _dataset(self, settings: Settings, split: str) -> tuple[Dataset, str]:
        data, source = settings.data, settings.benchmark.source
        # Pretrained models want large images. The built-in networks would be very slow on them.
        built_in = settings.model["_target_"].startswith("mindgap.models.networks.")
        largest = 64 if built_in else settings.model.get("input_size") or 224
        if self._key != (key := (source, data, largest)):
            self._key, self._by_split = key, dict[str, tuple[Dataset, str]]()
        if split not in self._by_split:
            dataset = load_dataset(
                source,
                data_root(data.root),
                Path(data.path) if data.path else None,
                image_size=data.image_size,
                largest_image=largest,
                test_share=data.test_share,
                allow_sample=data.allow_sample,
                split=split,
                columns={role: str(heading) for role, heading in (data.columns or {}).items()},
            )
            self._by_split[split] = dataset, dataset.fingerprint()
        return self._by_split[split]
