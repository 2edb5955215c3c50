"""The methods that one `mindgap tune` command tunes, each with its search space and the jobs that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mindgap.config.composer import Composer
from mindgap.config.keys import UnusedKey
from mindgap.config.overrides import ResolvedConfig
from mindgap.config.search_space import Choice, Interval, parse_dimension
from mindgap.config.settings import Tune
from mindgap.metrics.glossary import HIGHER_IS_BETTER
from mindgap.report.groups import format_setting
from mindgap.run.grid import GridPoint
from mindgap.run.init_from import resolve_run_config
from mindgap.run.tuning.search import Search, Values
from mindgap.store.identity import flatten, is_under_any, run_name
from mindgap.store.tuning import Tuning
from mindgap.support.errors import UserError

DEFAULT_VALIDATION = 0.1
_SPARE_PROPOSALS = 30  # for those that repeat a trial, or that a check such as s_min ≤ s_max refuses
# Searching these would change the examples or the score, and not the method.
_NEVER_SEARCHED = ("seed", "strategy", "benchmark", "tasks", "data", "eval", "tune")


@dataclass
class Candidate:
    """One method on one benchmark, with any other settings that the command fixes.

    Attributes:
        name: A name that differs for each point of the grid, apart from its seed.
        composer: Turns overrides into settings.
        overrides: The user's overrides for this method, by key and without the seed.
        untuned: Its config before tuning.
        seeds: The seeds with which the winner is tested.
        search: The search for its settings.
    """

    name: str
    composer: Composer
    overrides: dict[str, str]
    untuned: ResolvedConfig
    seeds: list[int]
    search: Search

    @property
    def strategy(self) -> str:
        """The name of the method."""
        return self.untuned.settings.choices["strategy"]

    @property
    def validation(self) -> float:
        """The fraction of the training examples that scores the trials."""
        return self.untuned.settings.data.validation or DEFAULT_VALIDATION

    def next_trials(self, count: int) -> dict[str, tuple[Values, ResolvedConfig]]:
        """Return up to `count` new trials, by the names of their folders. The very first has the defaults.

        A default that lies outside the space is replaced by a random value.
        """
        proposals = self.search.propose(count + _SPARE_PROPOSALS)
        if not self.search.trials:
            defaults = {key: format_setting(_value_in(self.untuned, key)) for key in self.search.space}
            proposals.insert(0, proposals[-1] | self.search.within_space(defaults))

        trials: dict[str, tuple[Values, ResolvedConfig]] = {}
        tried_values = [trial.values for trial in self.search.trials]
        tried_names = {trial.folder for trial in self.search.trials}
        refusals = []
        for values in proposals:
            if len(trials) == count:
                break
            if values in tried_values:
                continue
            tried_values.append(values)
            try:
                config = self._resolve(values, seed=self.search.seed, validation=self.validation)
            except UserError as error:
                refusals.append(error)
                continue
            name = run_name(config.settings.config)
            if name not in tried_names:
                trials.setdefault(name, (values, config))
        if not self.search.trials and not trials:
            raise UserError(f"The search space of {self.strategy} has no value that can be used. {refusals[0]}")
        return trials

    def winner(self, seed: int) -> ResolvedConfig:
        """Return the config of the best trial with another seed, trained on all training examples and then tested."""
        return self._resolve(self.search.best.values, seed, validation=0)

    def record(self, tune: Tune) -> Tuning:
        """Return what a report says about this search."""
        best = self.search.best
        return Tuning(
            search=self.name,
            metric=tune.metric,
            budget=tune.trials,
            trials=len(self.search.trials),
            failed=sum(trial.score is None for trial in self.search.trials),
            seed=self.search.seed,
            validation=self.validation,
            space={key: str(dimension) for key, dimension in self.search.space.items()},
            chosen=best.values,
            score=best.score,
        )

    def _resolve(self, values: Values, seed: int, validation: float) -> ResolvedConfig:
        """Return the config of one run. With validation examples, it never scores a test example."""
        overrides = self.overrides | {key: f"{key}={value}" for key, value in values.items()} | {"seed": f"seed={seed}"}
        if validation != self.untuned.settings.data.validation:
            overrides["data.validation"] = f"data.validation={validation}"
        if self.untuned.settings.eval.final_test:
            overrides["eval.final_test"] = "eval.final_test=false"
        return resolve_run_config(self.composer, list(overrides.values()))


def distinguishing_overrides(candidate: Candidate, all_candidates: Sequence[Candidate]) -> list[str]:
    """Return the overrides, such as `memory_size=200`, that tell a candidate from the others of its strategy."""
    rivals = [other for other in all_candidates if other.strategy == candidate.strategy]
    return [
        line for key, line in candidate.overrides.items() if any(other.overrides.get(key) != line for other in rivals)
    ]


def find_candidates(
    composer: Composer, grid: list[GridPoint], tune: Tune, typed_space: dict[str, str]
) -> list[Candidate]:
    """Return a candidate for each set of grid points that differ only in their seed.

    `typed_space` holds the ranges from the command line by key. They win over those in the config files.
    """
    candidates: dict[str, Candidate] = {}
    for point in grid:
        config = point.resolved_config
        name = run_name(config.settings.config | {"seed": 0})
        if name not in candidates:
            overrides = {composer.app.parse(line).key: line for line in config.overrides.command_line}
            overrides.pop("seed", None)
            space = _read_space(composer, config, overrides, typed_space)
            search = Search(space, HIGHER_IS_BETTER[tune.metric], tune.seed)
            candidates[name] = Candidate(name, composer, overrides, config, [], search)
        candidates[name].seeds.append(config.settings.seed)

    for key, text in typed_space.items():
        if text != "null" and not any(key in candidate.search.space for candidate in candidates.values()):
            raise UserError(f"{key}={text}: no method of this command has a value of {key} that can be searched.")
    return list(candidates.values())


def _read_space(
    composer: Composer, config: ResolvedConfig, fixed_overrides: dict[str, str], typed_space: dict[str, str]
) -> dict[str, Interval | Choice]:
    """Return a method's search space, without the settings that the user fixed or that this method does not use."""
    assert config.settings.tune
    space = {}
    for key, declaration in (flatten(config.settings.tune.space) | typed_space).items():
        if declaration in (None, "null") or key in fixed_overrides:
            continue
        if is_under_any(key, _NEVER_SEARCHED):
            raise UserError(f"{key} cannot be tuned, because the trials' scores could then not be compared.")
        default = _value_in(config, key)
        if default is None and not _uses_setting(composer, fixed_overrides, key):
            continue
        if dimension := parse_dimension(key, declaration, default):
            space[key] = dimension
    return space


def _value_in(config: ResolvedConfig, key: str) -> Any:
    """Return the value of a setting or the option of a group, or None if the config has neither."""
    values = flatten(config.settings.config) | config.settings.choices
    return values.get(config.key_changed_by(key))


def _uses_setting(composer: Composer, overrides: dict[str, str], key: str) -> bool:
    """Return whether a run with these overrides has a use for a setting. Raise if no run could have one."""
    if composer.is_group(key):
        return True
    try:
        composer.require_setting(list(overrides.values()), key)
    except UnusedKey:
        return False
    return True
