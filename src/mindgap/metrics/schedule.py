"""The steps at which the trainer and a Watcher evaluate, apart from task ends and the search for minima."""

from collections.abc import Iterable, Sequence

from mindgap.metrics.accuracy import GAP_WINDOW


def default_dense_steps(search: bool) -> int:
    """Return how many steps after a switch are all evaluated by default.

    With a search for minima, these are only the ten steps that the metric `stability_gap` needs.
    """
    return GAP_WINDOW if search else 2 * GAP_WINDOW


def is_scheduled(step: int, switches: Iterable[int], every: int, dense: int | Sequence[int]) -> bool:
    """Return whether the schedule asks for an evaluation after `step` updates.

    Args:
        step: The number of updates so far, over all tasks.
        switches: The steps at which a task ended and another began.
        every: Evaluate at every multiple of this many steps.
        dense: Also evaluate at each of this many steps after a switch. A list gives those offsets explicitly.
    """
    offsets = range(1, dense + 1) if isinstance(dense, int) else dense
    return step % every == 0 or any(step - switch in offsets for switch in switches)
