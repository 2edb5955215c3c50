"""The search for one method's settings.

It keeps no state on disk. Its proposals depend only on its seed and on the scores so far, so a search that is started
again proposes the same trials, and finds their runs finished.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from mindgap.config.search_space import Choice, Interval
from mindgap.support.randomness import generator

RANDOM_TRIALS = 8  # The trials before this many have ended are drawn at random.
SIGNIFICANT_DIGITS = 2

# The value of each searched setting, as one would type it.
Values = dict[str, str]


@dataclass(frozen=True)
class Trial:
    """One finished trial.

    Attributes:
        values: The settings that were tried.
        status: The run's status, such as "complete", "diverged" or "failed".
        score: Its metric on the validation examples, or None unless it is complete.
        folder: The run's folder, relative to that of all trials.
    """

    values: Values
    status: str
    score: float | None
    folder: str


@dataclass
class Search:
    """Proposes values with Optuna's TPE sampler, and keeps the results.

    Attributes:
        space: The values that each setting may take.
        higher_is_better: The direction in which the score improves.
        seed: Decides the random proposals.
        trials: The finished trials, in the order in which they were proposed.
    """

    space: Mapping[str, Interval | Choice]
    higher_is_better: bool
    seed: int
    trials: list[Trial] = field(default_factory=list)

    @property
    def best(self) -> Trial:
        """The trial with the best score, or the earliest of several. It has no score only if none has."""
        return max(self.trials, key=self._merit)

    def propose(self, count: int) -> list[Values]:
        """Return `count` proposals, given the trials so far. Some may repeat each other or an earlier trial."""
        distributions = {key: _to_distribution(dimension) for key, dimension in self.space.items()}
        sampler_seed = int(generator(self.seed, "tuning", len(self.trials)).integers(2**32))
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=sampler_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in self.trials:
            parameters = {key: _to_parameter(self.space[key], text) for key, text in trial.values.items()}
            finished = optuna.create_trial(params=parameters, distributions=distributions, value=self._merit(trial))
            study.add_trial(finished)

        proposals = []
        for _ in range(count):
            parameters = study.ask(distributions).params
            proposals.append({key: _to_text(self.space[key], parameters[key]) for key in self.space})
        return proposals

    def within_space(self, values: Values) -> Values:
        """Return those of the values that lie in the space."""
        return {key: text for key, text in values.items() if _contains(self.space[key], text)}

    def _merit(self, trial: Trial) -> float:
        """Return a number that is higher for a better trial. One that failed is worse than any other."""
        if trial.score is None:
            return -math.inf
        return trial.score if self.higher_is_better else -trial.score


def _to_distribution(dimension: Interval | Choice) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.is_logarithmic)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.is_logarithmic)


def _contains(dimension: Interval | Choice, text: str) -> bool:
    if isinstance(dimension, Choice):
        return text in dimension.values
    try:
        return dimension.low <= _to_parameter(dimension, text) <= dimension.high
    except ValueError:
        return False


def _to_parameter(dimension: Interval | Choice, text: str) -> Any:
    """Return a value in the type that Optuna uses for this dimension."""
    return text if isinstance(dimension, Choice) else type(dimension.low)(text)


def _to_text(dimension: Interval | Choice, parameter: Any) -> str:
    """Return a proposed value as one would type it. A real number is rounded, so that tables stay readable."""
    if isinstance(dimension, Choice) or isinstance(parameter, int):
        return str(parameter)
    # A narrow interval, such as 0.99 to 0.999, needs more digits.
    largest = max(abs(dimension.low), abs(dimension.high))
    digits = SIGNIFICANT_DIGITS + max(0, round(math.log10(largest / (dimension.high - dimension.low))))
    rounded = float(f"{parameter:.{digits}g}")
    return f"{min(max(rounded, dimension.low), dimension.high):.10g}"
