"""The verdict on an update or a comparison: PASSED, FAILED or UNDECIDED."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.doubts import find_doubts
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.learning import find_learning_failure
from mindgap.deploy.gate.limits import LimitResult, Limits, active_limits, apply_limits
from mindgap.deploy.gate.measures import MeasureCheck
from mindgap.deploy.gate.wording import describe_failed_limit

if TYPE_CHECKING:
    from mindgap.run.interpolation import LayerAttribution  # imports torch

EXIT_PASSED = 0
EXIT_FAILED = 1
EXIT_UNDECIDED = 3


@dataclass
class Judgement:
    """A verdict, with everything that the pages show about it.

    Attributes:
        failures: A message for each reason why the update fails.
        doubts: A message for each gap in the test data that could hide a large drop, with what to add.
        evidence: The statistics on accuracy. None if the run diverged, or if its targets are not classes.
        limit_results: The result of each limit on accuracy that was tested.
        notes: Remarks that do not affect the verdict.
        allows_undecided: Whether an UNDECIDED verdict exits with 0.
        get_input: A function that returns a test example's input, given its index in the predictions. None if the
            inputs are not available.
        explanation: Which layers caused the drop, if a limit failed and the model could be run.
        blends: The models between the old and the new weights that were tried as repairs.
        best_blend: The blend that `mindgap repair` chooses, if any passes.
        remedy: A message that says whether and how the update can be repaired.
        measures: The results on measures other than accuracy, such as a loss.
    """

    failures: list[str]
    doubts: list[str] = field(default_factory=list)
    evidence: Evidence | None = None
    limit_results: list[LimitResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allows_undecided: bool = False
    get_input: Callable[[int], np.ndarray] | None = None
    explanation: "LayerAttribution | None" = None
    blends: list[Blend] = field(default_factory=list)
    best_blend: Blend | None = None
    remedy: str = ""
    measures: MeasureCheck | None = None

    @property
    def verdict(self) -> Literal["PASSED", "FAILED", "UNDECIDED"]:
        """The verdict in one word. A failure outranks a doubt."""
        if self.failures:
            return "FAILED"
        if self.doubts:
            return "UNDECIDED"
        return "PASSED"

    @property
    def exit_code(self) -> int:
        """The exit code of the command that made this judgement."""
        if self.failures:
            return EXIT_FAILED
        if self.doubts and not self.allows_undecided:
            return EXIT_UNDECIDED
        return EXIT_PASSED

    @property
    def failed_forgetting_limits(self) -> list[LimitResult]:
        """The results of the limits on the earlier tasks that failed. `explanation` is about the first of them."""
        return [result for result in self.limit_results if result.limits_forgetting and not result.passed]

    @property
    def headline(self) -> str:
        """One line with the verdict, a colon, and all of the reasons for it."""
        if self.failures:
            return f"FAILED: {' '.join(self.failures)}"
        if self.doubts:
            return f"UNDECIDED: No limit failed, but a large drop could have gone unnoticed. {' '.join(self.doubts)}"
        return "PASSED: Every limit is met."


def judge(evidence: Evidence, user_limits: Limits) -> Judgement:
    """Test the evidence against the user's limits and the default ones, and return the verdict."""
    results = apply_limits(evidence, user_limits)
    failures = [describe_failed_limit(result, evidence) for result in results if not result.passed]
    if evidence.is_update and "min_new" not in user_limits:
        learning_failure = find_learning_failure(evidence)
        if learning_failure:
            failures.append(learning_failure)
    doubts = find_doubts(evidence, active_limits(user_limits))
    return Judgement(failures, doubts, evidence, results)
