"""All that can be known of a run before torch is imported: its data, its tasks and its description."""

import glob
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from mindgap.config.composer import Composer, ResolvedConfig
from mindgap.config.settings import Settings, read_settings
from mindgap.data.labels import readable
from mindgap.data.tasks import TaskSequence, cut_into_tasks
from mindgap.run import fingerprints
from mindgap.run.init_from import init_files, init_run
from mindgap.run.inputs import DataReader, reads_image_files
from mindgap.run.results import SAMPLE_WARNING
from mindgap.store.folder import RunFolder
from mindgap.store.identity import digest, identity, run_name, settings
from mindgap.store.kept import read_trained_rows
from mindgap.store.summary import Description, Summary, describe
from mindgap.support.errors import UserError

_NO_KEYS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Plan:
    request: ResolvedConfig
    sequence: TaskSequence
    description: Description
    notes: list[str]  # what the user should know before it starts
    checkpoint: Path | None = None  # that it goes on from
    served_before: Callable[[], list[str]] | None = None  # for an update: the earlier run's answer for each test row

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def steps(self) -> list[int]:
        return self.description["steps"]


def task_name(data: Path) -> str:
    return readable(data.name if data.is_dir() else data.stem)


def data_form(settings: Settings) -> str:
    """An image has one key as a file, and another as an array."""
    return "files" if reads_image_files(settings) else "arrays"


def plan_of(request: ResolvedConfig, sequence: TaskSequence, data_fingerprint: str, split: str) -> Plan:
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
    if probes := {name: code for name, node in settings.probes.items() if (code := fingerprints.plugin(node))}:
        description["fingerprints"]["probes"] = probes
    if request.wishes.defaults:
        description["defaults"] = request.wishes.defaults
    return Plan(request, sequence, description, notes)


def as_it_began(composer: Composer, request: ResolvedConfig, earlier: Description | None) -> ResolvedConfig:
    """The request under the defaults that `earlier` began with, if that makes it the same run."""
    if earlier and (defaults := earlier.get("defaults")):
        with suppress(UserError):
            then = composer.request(replace(request.wishes, defaults=defaults))
            if settings(then.settings.config) == settings(earlier["config"]):
                return then
    return request


class Planner:
    def __init__(self) -> None:
        self._reader = DataReader()
        self._description = cache(RunFolder.description)  # every job of a sweep looks at its neighbours

    def place(self, composer: Composer, request: ResolvedConfig, folder: Path) -> tuple[Plan, RunFolder]:
        """The plan, and its folder. Where that has its default name and is new, the run may lie beside it under
        another name, from before its data moved or a default changed."""
        asked, config = RunFolder(folder), request.settings.config
        earlier = asked.description()
        if not earlier and folder.as_posix().endswith(run_name(config)):
            pattern = f"{glob.escape(config['choices']['strategy'])}_*seed{config['seed']}_*"
            for beside in map(RunFolder, sorted(folder.parent.glob(pattern))):
                with suppress(UserError):  # a damaged neighbour is no concern of this run
                    other = self._description(beside)
                    # A finished run is not taken for one that today's defaults would measure more closely.
                    then = request if (beside / "summary.json").exists() else as_it_began(composer, request, other)
                    if other and settings(other["config"]) == settings(then.settings.config):
                        as_there = self.plan(then, other)
                        if identity(as_there.description) == identity(other):
                            return as_there, beside
        if earlier and (then := as_it_began(composer, request, earlier)) is not request:
            plan = self.plan(then, earlier)
            if identity(plan.description) == identity(earlier):
                return plan, asked
        return self.plan(request, earlier), asked

    def plan(self, request: ResolvedConfig, earlier: Description | None = None) -> Plan:
        """Unless `data.split` says otherwise, data that `earlier` or the `init` run has used keep that run's split."""
        settings, init = request.settings, init_run(request.settings.init)
        init_files(settings)  # a misspelt name is the first thing to say
        own_data = settings.benchmark.source == "folder"
        split = (settings.data.split or "stable") if own_data else "shuffled"  # the papers' sets do not grow
        for run in (earlier, init and init.summary()) if own_data and not settings.data.split else ():
            if run and run.get("split") == "shuffled" and self._has_data_of(run, settings, "shuffled"):
                split = "shuffled"
        before, whole = self._trained_before(settings, split, init)
        same_rows = init and (summary := init.summary()) and not whole and self._has_data_of(summary, settings, split)
        if not (whole or same_rows or settings.data.unseen):
            self._require_own_test_rows(settings, split)
        distinct = own_data and not request.wishes.defaults.get("scores_trained_rows")
        plan = plan_of(request, *self._tasks(settings, split, before if distinct else None), split)
        # A checkpoint is taken to have learned its data's training rows, unless the user says that it saw none.
        if distinct and (whole or not (init or settings.data.unseen)):
            plan.description["trained_on"] = data_form(settings)
        return plan

    def tasks_of(self, run: RunFolder, summary: Summary) -> TaskSequence:
        """Those of a finished run, from its data."""
        settings, trained = read_settings(summary["config"]), read_trained_rows(run.path)
        try:
            sequence, fingerprint = self._tasks(settings, summary["split"], trained)
        except UserError as error:
            raise UserError(f"its data cannot be read: {error}") from error
        if fingerprint != summary["fingerprints"]["data"]:
            raise UserError("its data have changed.")
        return sequence

    def _has_data_of(self, run: Description, settings: Settings, split: str) -> bool:
        """Whether these are its very rows, on the same sides."""
        fingerprint = self._fingerprint(settings, split)
        same_sides = run["config"].get("data", {}).get("validation") == settings.data.validation
        return same_sides and fingerprint == run["fingerprints"].get("data")

    def _trained_before(self, settings: Settings, split: str, init: RunFolder | None) -> tuple[np.ndarray, bool]:
        """The keys of rows that the model was trained on before this run, and whether those are all."""
        if not settings.loads_a_model:
            return _NO_KEYS, True
        if not init or not (summary := init.summary()):
            return _NO_KEYS, False
        own_data = settings.benchmark.source == "folder"
        if own_data and (keys := read_trained_rows(init.path)) is not None:
            return keys, summary.get("trained_on") == data_form(settings)
        if self._has_data_of(summary, settings, split):
            return _NO_KEYS, not summary["config"].get("init")  # this run's training rows are that one's
        if own_data and not summary["config"].get("init"):
            with suppress(UserError):
                sequence = Planner().tasks_of(init, summary)
                keys = sequence.dataset.row_keys()[np.concatenate([task.train for task in sequence.tasks])]
                return keys, data_form(read_settings(summary["config"])) == data_form(settings)
        return _NO_KEYS, False

    def _require_own_test_rows(self, settings: Settings, split: str) -> None:
        model = settings.init or "The model"
        if settings.data.validation:
            raise UserError(
                f"data.validation would score training rows, which {model} may have been trained on. "
                "Leave it out, or add data.unseen=true if the model has seen none of them."
            )
        if self._reader.read(settings, split)[0].held_out:
            raise UserError(
                f"These data have no test rows of their own, and {model} may have been trained on any that are held "
                "out now. Give them train/ and test/ folders or a split column, or add data.unseen=true if the model "
                "has seen none of them."
            )

    def _fingerprint(self, settings: Settings, split: str) -> str:
        fingerprint = self._reader.read(settings, split)[1]
        # The data's own fingerprint does not tell the validation rows.
        return digest([fingerprint, split], 16) if settings.data.validation and split == "stable" else fingerprint

    def _tasks(self, settings: Settings, split: str, trained: np.ndarray | None) -> tuple[TaskSequence, str]:
        """With the fingerprint of their data."""
        benchmark, data = settings.benchmark, settings.data
        dataset = self._reader.read(settings, split)[0]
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
            trained=trained,
            test_rows=settings.eval.rows,
        )
        return sequence, sequence.fingerprint(self._fingerprint(settings, split))
