"""The verdict on an update or a comparison: PASSED, FAILED or UNDECIDED."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.doubts import find_doubts
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.learning import find_learning_failures
from mindgap.deploy.gate.limits import LimitResult, Limits, active_limits, apply_limits, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureLimits, active_measure_limits
from mindgap.deploy.gate.wording import describe_failed_limit, describe_failed_measures
from mindgap.metrics.measures import LOSS, PERPLEXITY

if TYPE_CHECKING:
    from mindgap.run.interpolation import LayerAttribution  # imports torch

EXIT_PASSED = 0
EXIT_FAILED = 1
EXIT_UNDECIDED = 3
DEFAULT_LANGUAGE_LOSS_LIMIT = 0.1  # in nats, which raises the perplexity by about a tenth


@dataclass(frozen=True)
class Checkpoint:
    """One of the models in a Trainer's output folder, with its own judgement.

    Attributes:
        folder: Its path within that folder: "checkpoint-N", or "." for the model that was saved after training.
        step: The step at which it was saved, or None for the model that was saved after training.
        judgement: Its verdict against the base model.
    """

    folder: str
    step: int | None
    judgement: "Judgement"

    @property
    def name(self) -> str:
        """Its name on pages."""
        return "the final model" if self.step is None else self.folder


@dataclass
class Judgement:
    """A verdict, with everything that the pages show about it.

    Attributes:
        failures: A message for each reason why the new model fails.
        doubts: A message for each gap in the evidence that could hide a large drop, with what to add.
        limits_met: The flags of the limits on forgetting that were tested and hold. PASSED needs at least one.
        evidence: The statistics that the verdict rests on, or None if there are none, as for a run that diverged.
        limit_results: The result of each limit on accuracy that was tested.
        measure_limits: The limit on each measure that has one.
        notes: Remarks that do not affect the verdict.
        allows_undecided: Whether an UNDECIDED verdict exits with 0.
        get_input: A function that returns a test example's input, given its index in the table of evidence. None if
            the inputs are not available.
        explanation: Which layers caused the drop, if a limit failed and the model could be run.
        blends: The models between the old and the new weights that were tried as repairs.
        best_blend: The blend that `mindgap repair` chooses, if any passes.
        remedy: A message that says whether and how the update can be repaired.
        lead: Sentences that come before the reasons, such as which checkpoint the verdict is about.
        checkpoints: The results of all the models in a Trainer's output folder, in the order of their steps.
        chosen_checkpoint: The one of those that this judgement is about.
        shows_texts: Whether the examples' names are the user's own texts, which only `check.html` may show.
    """

    failures: list[str]
    doubts: list[str] = field(default_factory=list)
    limits_met: list[str] = field(default_factory=list)
    evidence: Evidence | None = None
    limit_results: list[LimitResult] = field(default_factory=list)
    measure_limits: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    allows_undecided: bool = False
    get_input: Callable[[int], np.ndarray] | None = None
    explanation: "LayerAttribution | None" = None
    blends: list[Blend] = field(default_factory=list)
    best_blend: Blend | None = None
    remedy: str = ""
    lead: str = ""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    chosen_checkpoint: Checkpoint | None = None
    shows_texts: bool = False

    @property
    def verdict(self) -> Literal["PASSED", "FAILED", "UNDECIDED"]:
        """The verdict in one word. A failure outranks a doubt, and having tested nothing is no pass."""
        if self.failures:
            return "FAILED"
        if self.limits_met and not self.doubts:
            return "PASSED"
        return "UNDECIDED"

    @property
    def exit_code(self) -> int:
        """The exit code of the command that made this judgement."""
        if self.verdict == "FAILED":
            return EXIT_FAILED
        return EXIT_PASSED if self.verdict == "PASSED" or self.allows_undecided else EXIT_UNDECIDED

    @property
    def reasons(self) -> list[str]:
        """The messages that explain the verdict: the failures, or else the doubts. A pass has none."""
        return self.failures or self.doubts

    @property
    def failed_forgetting_limits(self) -> list[LimitResult]:
        """The results of the limits on the earlier tasks that failed. `explanation` is about the first of them."""
        return [result for result in self.limit_results if result.limits_forgetting and not result.passed]

    @property
    def headline(self) -> str:
        """One line with the verdict, a colon, and all of the reasons for it."""
        sentences = [self.lead] if self.lead else []
        sentences += self.reasons
        return f"{self.verdict}: {' '.join(sentences) or 'Every limit is met.'}"


def judge(evidence: Evidence, user_limits: Limits, user_measure_limits: MeasureLimits | None = None) -> Judgement:
    """Test the evidence against the user's limits and the default ones, and return the verdict.

    Every verdict on an update, a comparison or a repair comes from this function.
    """
    user_measure_limits = user_measure_limits or {}
    results = apply_limits(evidence, user_limits)
    has_default_loss_limit = evidence.is_language_model and PERPLEXITY not in user_measure_limits
    defaults = {LOSS: DEFAULT_LANGUAGE_LOSS_LIMIT} if has_default_loss_limit else {}
    measure_limits = active_measure_limits(evidence.measures, user_measure_limits, defaults)

    failures = list(evidence.failures)
    limits_met = []
    for result in results:
        failures += describe_failed_limit(result, evidence)
        if result.passed and result.limits_forgetting:
            limits_met.append(limit_flag(result.name))
    for name, limit in measure_limits.items():
        changes = [change for change in evidence.measures if change.name == name and change.role != "new task"]
        failing = [change for change in changes if change.fails(limit)]
        failures += describe_failed_measures(failing, limit, evidence)
        if not failing and any(change.drop is not None for change in changes):
            limits_met.append(f"{MEASURE_DROP_FLAG} {name}")
    if evidence.is_update:
        failures += find_learning_failures(evidence, has_own_minimum="min_new" in user_limits)

    doubts = find_doubts(evidence, active_limits(user_limits), measure_limits)
    if not (limits_met or failures or doubts):
        doubts.append("No limit on forgetting was tested. Leave at least one of them on.")
    return Judgement(failures, doubts, limits_met, evidence, results, measure_limits, list(evidence.notes))
