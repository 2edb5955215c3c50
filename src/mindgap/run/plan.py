"""Plan a run: read its data, cut them into tasks, describe the run and find its folder, before any training."""

import glob
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindgap.config.composer import Composer
from mindgap.config.overrides import ResolvedConfig
from mindgap.config.settings import Benchmark, Settings, read_settings
from mindgap.data.blur import blur_tasks
from mindgap.data.labels import printable_name
from mindgap.data.readers.mnist import find_idx_folder
from mindgap.data.tasks import TaskSequence, cut_into_tasks
from mindgap.run import fingerprints
from mindgap.run.init_from import find_init_run, init_files, init_summary
from mindgap.run.inputs import DataReader, reads_image_files
from mindgap.run.results import SAMPLE_WARNING
from mindgap.store.benchmark_name import name_after_data
from mindgap.store.folder import RunFolder
from mindgap.store.identity import FlatConfig, deciding_settings, digest, flatten, identity, run_name
from mindgap.store.kept import read_trained_keys
from mindgap.store.migrations import is_too_old_to_reuse, may_test_on_trained_examples
from mindgap.store.summary import OWN_LOOP, Description, Fingerprints, Summary, describe
from mindgap.support.errors import UserError

_NO_KEYS = np.empty(0, np.uint64)
_RUN_ID_LENGTH = 12
_MLP_PRESET_KEYS = ("scale", "s_min", "s_max", "class_weight_length", "lr", "omega", "precondition.rows", "parts")


@dataclass(frozen=True)
class Plan:
    """Everything that is known about a run before its network is built.

    Attributes:
        resolved_config: The run's resolved config.
        sequence: Its data, cut into tasks.
        description: What will be written to `run.json`.
        notes: Sentences that the user should read before the run starts.
        checkpoint: The `checkpoint.pt` that the run resumes from, if any.
        served_before: For an update, returns the class that the parent run predicts for each test example.
    """

    resolved_config: ResolvedConfig
    sequence: TaskSequence
    description: Description
    notes: list[str]
    checkpoint: Path | None = None
    served_before: Callable[[], list[str]] | None = None

    @property
    def settings(self) -> Settings:
        """The run's validated settings."""
        return self.resolved_config.settings

    @property
    def steps(self) -> list[int]:
        """The number of training steps of each task."""
        return self.description["steps"]


class _PriorTraining(NamedTuple):
    """What is known about the examples that a model was trained on before this run.

    Attributes:
        keys: The hashes of such examples. They must not be used for testing.
        is_complete: Whether it is certain that no other test example of this run was trained on.
    """

    keys: np.ndarray
    is_complete: bool


def task_name(data: Path) -> str:
    """Return the name of a task that is made of all the data in this folder or file."""
    return printable_name(data.name if data.is_dir() else data.stem)


def data_form(settings: Settings) -> str:
    """Return whether the data are "files" or "arrays". The same image has a different hash in each form."""
    return "files" if reads_image_files(settings) else "arrays"


def data_forms_in_chain(summary: Summary) -> set[str]:
    """Return the forms of the user's data that a run, and the chain of updates before it, were trained on."""
    settings = read_settings(summary["config"])
    own_form = {data_form(settings)} if settings.benchmark.source == "folder" else set()
    return own_form | set(summary.get("earlier_data_forms", ()))


def make_plan(resolved: ResolvedConfig, sequence: TaskSequence, data_fingerprint: str, split: str) -> Plan:
    """Return the plan of a run whose data are already cut into tasks, with a new description and id.

    `split` names the rule that chose the test examples, such as "stable".
    """
    settings = resolved.settings
    dataset = sequence.dataset
    if settings.augment and dataset.inputs.ndim != 4:
        raise UserError("augment=true needs images, but the data are feature vectors. Set augment=false.")

    steps = settings.steps_per_task([len(task.train) for task in sequence.tasks])
    _check_boundaries(settings.benchmark, steps)

    is_sample = bool(dataset.sample_reason)
    notes = list(sequence.notes)
    if is_sample:
        notes.append(f"Using a {SAMPLE_WARNING}. {dataset.sample_reason}")
    if resolved.presets:
        notes.append(
            f"{settings.choices['strategy']} chose {' '.join(resolved.presets)}. These suit the model and the data, "
            "as the manual's Methods page explains. You can override them."
        )

    description = describe(
        id=uuid.uuid4().hex[:_RUN_ID_LENGTH],
        strategy=settings.choices["strategy"],
        benchmark=settings.choices["benchmark"] + ("_sample" if is_sample else ""),
        sample=is_sample,
        seed=settings.seed,
        steps=steps,
        task_names=[task.name for task in sequence.tasks],
        classes=dataset.classes,
        rows=len(dataset.labels),
        split=split,
        presets=resolved.presets,
        explicit=resolved.explicit_keys,
        config=settings.config,
        fingerprints=_fingerprints_of(settings, data_fingerprint),
    )
    description["benchmark"] = name_after_data(description, _location_of_data(settings))
    if resolved.overrides.defaults:
        description["defaults"] = resolved.overrides.defaults
    return Plan(resolved, sequence, description, notes)


def _check_boundaries(benchmark: Benchmark, steps: list[int]) -> None:
    """Raise if `benchmark.blur` or `benchmark.fade` does not fit the tasks' numbers of steps."""
    if benchmark.blur and 0 in steps:
        raise UserError("benchmark.blur would deal examples to a task of 0 steps, which is not trained. Leave it out.")
    lengths_after_switches = [length for length in steps[1:] if length]
    if benchmark.fade and not lengths_after_switches:
        raise UserError("benchmark.fade needs a switch between two tasks, and this run has none.")
    if benchmark.fade and benchmark.fade > min(lengths_after_switches):
        raise UserError(
            f"benchmark.fade={benchmark.fade}: a task has only {min(lengths_after_switches)} steps, so it would end "
            "before it has faded in. Shorten the fade, or train for longer."
        )


def _location_of_data(settings: Settings) -> str | None:
    """Return `data.path`, or the folder under it in which a data set in MNIST's format was found."""
    if settings.data.path and settings.benchmark.source == "mnist":
        return str(find_idx_folder(Path(settings.data.path), any_data_set=True))
    return settings.data.path


def require_dense_steps_within_tasks(plan: Plan) -> None:
    """Raise if the user's `eval.dense` reaches past the end of every task that follows a switch.

    A default, or a value from a built-in config or an earlier run, is not the user's mistake. It ends with the task.
    """
    dense = plan.settings.eval.dense
    last_offset = dense if isinstance(dense, int) else max(dense, default=0)
    longest_task = max(plan.steps[1:], default=0)  # It is 0 if there is no switch, as when a model is adopted.
    if "eval.dense" in plan.resolved_config.typed_keys and 0 < longest_task < last_offset:
        raise UserError(
            f"eval.dense={dense}: no task after a switch has more than {longest_task} steps. Use at most "
            f"{longest_task}, or evaluate after every step with eval.every=1."
        )


def _fingerprints_of(settings: Settings, data_fingerprint: str) -> Fingerprints:
    """Return the hashes of a run's data, code, initial weights and user-written probes."""
    initial_files = init_files(settings)
    hashes: Fingerprints = {
        "data": data_fingerprint,
        "code": fingerprints.hash_mindgap_code(),
        "user_code": fingerprints.hash_user_code(settings.config),
        "init": fingerprints.hash_files(initial_files) if initial_files else None,
    }
    for name, probe_config in settings.probes.items():
        if probe_hash := fingerprints.hash_plugin(probe_config):
            hashes.setdefault("probes", {})[name] = probe_hash
    return hashes


def _values_before_mlp_presets(resolved: ResolvedConfig, stored: Description) -> FlatConfig:
    """Return a stored run's values in place of the presets that `model=auto` gets on feature vectors, if it lacks them.

    Earlier releases gave those presets only to `model=mlp`.
    """
    if resolved.settings.choices["model"] != "auto" or stored["benchmark"] == OWN_LOOP:
        return {}
    stored_choices = stored["config"]["choices"]
    stored_values = flatten(stored["config"]) | {"parts": stored_choices.get("parts", "none")}
    new_keys = {preset.partition("=")[0] for preset in resolved.presets if preset not in stored.get("presets", ())}
    # If the user set a key for the stored run and leaves it out now, that is another run.
    return {
        key: stored_values.get(key) for key in new_keys - set(stored.get("explicit", ())) if key in _MLP_PRESET_KEYS
    }


def _with_stored_defaults(composer: Composer, resolved: ResolvedConfig, stored: Description) -> ResolvedConfig | None:
    """Resolve the user's overrides again with the defaults that a stored run began with.

    Return the result if it has exactly the stored run's settings. Return None if it does not, if no default has changed
    since, or if the stored run is too old to reuse.
    """
    defaults = stored.get("defaults", {}) | _values_before_mlp_presets(resolved, stored)
    if not defaults or is_too_old_to_reuse(stored):
        return None
    try:
        with_defaults = composer.resolve_config(replace(resolved.overrides, defaults=defaults))
    except UserError:
        return None
    is_same_run = deciding_settings(with_defaults.settings.config) == deciding_settings(stored["config"])
    return with_defaults if is_same_run else None


class Planner:
    """Makes plans. It caches the data and the folders that it reads, so use one planner for all jobs of a sweep."""

    def __init__(self) -> None:
        self._reader = DataReader()
        self._read_sibling = cache(RunFolder.description)

    def plan_and_locate(self, composer: Composer, resolved: ResolvedConfig, path: Path) -> tuple[Plan, RunFolder]:
        """Return the plan of a run that is to go into the folder `path`, and the folder that it really belongs in.

        The two folders differ if the same run is already stored beside `path` under an older default name. A run that
        is already stored is planned with the defaults that it began with, so that it can be resumed or reused.
        """
        folder = RunFolder(path)
        stored = folder.description()
        if not stored:
            has_default_name = path.as_posix().endswith(run_name(resolved.settings.config))
            renamed_run = self._find_under_other_name(composer, resolved, path.parent) if has_default_name else None
            return renamed_run or (self.plan(resolved), folder)

        if with_stored_defaults := _with_stored_defaults(composer, resolved, stored):
            plan = self.plan(with_stored_defaults, stored)
            if identity(plan.description) == identity(stored):
                return plan, folder
        return self.plan(resolved, stored), folder

    def _find_under_other_name(
        self, composer: Composer, resolved: ResolvedConfig, parent_folder: Path
    ) -> tuple[Plan, RunFolder] | None:
        """Return the plan and folder of this run if it is stored in `parent_folder` under another default name.

        A default name ends in a hash of the settings, so it changes when the data move or when a default changes.
        """
        config = resolved.settings.config
        pattern = f"{glob.escape(config['choices']['strategy'])}_*seed{config['seed']}_*"
        for sibling in map(RunFolder, sorted(parent_folder.glob(pattern))):
            with suppress(UserError):  # A damaged sibling is no concern of this run.
                stored = self._read_sibling(sibling)
                if not stored:
                    continue
                candidate = resolved
                # Only an unfinished run gets its old defaults. The current ones may measure a run more precisely, so a
                # finished run has to match them.
                if not (sibling / "summary.json").exists():
                    candidate = _with_stored_defaults(composer, resolved, stored) or resolved
                if deciding_settings(stored["config"]) == deciding_settings(candidate.settings.config):
                    plan = self.plan(candidate, stored)
                    if identity(plan.description) == identity(stored):
                        return plan, sibling
        return None

    def plan(self, resolved: ResolvedConfig, stored: Description | None = None) -> Plan:
        """Read the data, cut them into tasks, and return the run's plan.

        Args:
            resolved: The run's config.
            stored: The description of the run that is already in the folder, if any.

        Raises:
            UserError: The data cannot be used, or the initial model may have been trained on the test examples.
        """
        settings = resolved.settings
        init_files(settings)  # A misspelt file name is reported before anything else.
        parent = init_summary(settings.init)
        split = self._choose_split_rule(settings, [stored, parent])

        prior_training = self._find_prior_training(settings, split, parent)
        if not prior_training.is_complete:
            has_parents_test_examples = parent is not None and self._has_same_data(parent, settings, split)
            if not has_parents_test_examples and not settings.data.unseen:
                self._require_given_test_split(settings, split)

        uses_own_data = settings.benchmark.source == "folder"
        excludes_trained = uses_own_data and not may_test_on_trained_examples(resolved.overrides.defaults)
        sequence, data_fingerprint = self._make_tasks(
            settings, split, prior_training.keys if excludes_trained else None
        )
        plan = make_plan(resolved, sequence, data_fingerprint, split)
        if stored is None:  # A stored run can be resumed and reused, whatever its schedule is.
            require_dense_steps_within_tasks(plan)

        # A model from outside mindgap is assumed to have learned exactly these data's training examples, unless the
        # user says that it saw none of them. With that, the run knows all the examples that its model was trained on.
        learned_these_data = not find_init_run(settings.init) and not settings.data.unseen
        if excludes_trained and (prior_training.is_complete or learned_these_data):
            plan.description["trained_on"] = data_form(settings)
        return plan

    def reload_tasks(self, run: RunFolder, summary: Summary) -> TaskSequence:
        """Read a finished run's data again, and return its tasks.

        Raises:
            UserError: The data are gone or have changed. The message is a clause for the caller to put in a sentence.
        """
        settings = read_settings(summary["config"])
        trained_keys = read_trained_keys(run.path)
        try:
            sequence, data_fingerprint = self._make_tasks(settings, summary["split"], trained_keys)
        except UserError as error:
            raise UserError(f"its data cannot be read: {error}") from error
        if data_fingerprint != summary["fingerprints"]["data"]:
            raise UserError("its data have changed.")
        return sequence

    def _choose_split_rule(self, settings: Settings, related_runs: list[Description | None]) -> str:
        """Return how test examples are chosen where the data have none: "stable" (by their hashes) or "shuffled".

        Unless `data.split` is set, data that one of the `related_runs` has used keep that run's test examples.
        """
        if settings.benchmark.source != "folder":
            return "shuffled"  # Built-in data sets never grow, so their split need not be stable.
        if settings.data.split:
            return settings.data.split
        for run in related_runs:
            if run and run.get("split") == "shuffled" and self._has_same_data(run, settings, "shuffled"):
                return "shuffled"
        return "stable"

    def _has_same_data(self, run: Description, settings: Settings, split: str) -> bool:
        """Return whether these settings give exactly the examples of another run, each in the same split."""
        data_fingerprint = self._data_fingerprint(settings, split)
        has_same_validation = run["config"].get("data", {}).get("validation") == settings.data.validation
        return has_same_validation and data_fingerprint == run["fingerprints"].get("data")

    def _find_prior_training(self, settings: Settings, split: str, parent: Summary | None) -> _PriorTraining:
        """Return the hashes of the examples that must not be tested on, because the initial model trained on them.

        `parent` is the summary of the run that `init` names, if it names one.
        """
        if not settings.loads_a_model:
            return _PriorTraining(_NO_KEYS, is_complete=True)
        parent_folder = find_init_run(settings.init)
        if not parent_folder or not parent:
            return _PriorTraining(_NO_KEYS, is_complete=False)

        uses_own_data = settings.benchmark.source == "folder"
        stored_keys = read_trained_keys(parent_folder.path) if uses_own_data else None
        if stored_keys is not None:
            # "trained_on" is "files" or "arrays". The same image has a different hash in each form.
            keys_are_comparable = parent.get("trained_on") == data_form(settings)
            return _PriorTraining(stored_keys, is_complete=keys_are_comparable)

        # Otherwise, infer the examples from the parent's data. That list is complete only if it started untrained.
        parent_began_untrained = not parent["config"].get("init")
        if self._has_same_data(parent, settings, split):
            # No hashes are needed: the parent had the same split, so it saw none of these test examples.
            return _PriorTraining(_NO_KEYS, is_complete=parent_began_untrained)
        if uses_own_data and parent_began_untrained:
            with suppress(UserError):
                # A new planner leaves this one's cache alone.
                parent_tasks = Planner().reload_tasks(parent_folder, parent)
                training_indices = np.concatenate([task.train for task in parent_tasks.tasks])
                keys_are_comparable = data_form(read_settings(parent["config"])) == data_form(settings)
                return _PriorTraining(parent_tasks.dataset.example_keys()[training_indices], keys_are_comparable)
        return _PriorTraining(_NO_KEYS, is_complete=False)

    def _require_given_test_split(self, settings: Settings, split: str) -> None:
        """Raise unless the run evaluates on a test split that came with the data.

        Examples that mindgap holds out itself may be among those that the initial model was trained on.
        """
        model = settings.init or "the model"
        if settings.data.validation:
            raise UserError(
                f"data.validation would evaluate on training examples, which {model} may have been trained on. "
                "Start from a run that had the same data.validation, or add data.unseen=true if the model has seen "
                "none of them. Only `mindgap tune` cannot do without validation examples."
            )
        if self._reader.read(settings, split).dataset.held_out:
            raise UserError(
                f"These data have no test split of their own, and {model} may have been trained on any examples that "
                "are held out now. Give the data train/ and test/ folders or a split column, or add data.unseen=true "
                "if the model has seen none of them."
            )

    def _data_fingerprint(self, settings: Settings, split: str) -> str:
        """Return the hash of the data set, and of how it is split."""
        fingerprint = self._reader.read(settings, split).fingerprint
        # The data set's own hash covers its test split, but not the rule that chooses the validation examples.
        if settings.data.validation and split == "stable":
            return digest([fingerprint, split], fingerprints.FINGERPRINT_LENGTH)
        return fingerprint

    def _make_tasks(self, settings: Settings, split: str, trained_keys: np.ndarray | None) -> tuple[TaskSequence, str]:
        """Cut the data into tasks, and return those with the fingerprint of their examples.

        Test examples that are among `trained_keys`, or that are also training examples, are left out. With None, all
        test examples stay.
        """
        benchmark = settings.benchmark
        dataset = self._reader.read(settings, split).dataset
        groups_classes = benchmark.task_count or benchmark.task_sizes or benchmark.class_order
        tasks_are_unspecified = benchmark.cut == "auto" and not groups_classes and dataset.domains is None
        if settings.steps == 0 and tasks_are_unspecified:
            # The run only adopts a model that learned these data at once. So they are one task, not groups of classes.
            name = task_name(Path(settings.data.path or ""))
            dataset = replace(dataset, domains=np.zeros_like(dataset.labels), domain_names=[name])
        sequence = cut_into_tasks(
            dataset,
            benchmark.cut,
            seed=settings.seed,
            task_count=benchmark.task_count,
            angles=benchmark.angles,
            order=[str(name) for name in benchmark.order] if benchmark.order else None,
            shuffle_classes=benchmark.shuffle_classes,
            class_order=benchmark.class_order,
            task_sizes=benchmark.task_sizes,
            max_tasks=settings.tasks,
            validation=settings.data.validation,
            split=split,
            trained_keys=trained_keys,
            max_test_examples=settings.eval.rows,
        )
        if benchmark.blur:
            sequence = blur_tasks(sequence, benchmark.blur, settings.seed)
        return sequence, sequence.fingerprint(self._data_fingerprint(settings, split))
