"""Connecting a Watcher to the search for minima.

Between scheduled evaluations, the search scores small samples of the earlier tasks' test sets. It asks for a full
evaluation wherever a task may have reached a new lowest accuracy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import numpy as np
from torch import nn

from mindgap.loops.evaluation.evaluator import Evaluator
from mindgap.loops.evaluation.networks import Network
from mindgap.loops.evaluation.results import TaskResult
from mindgap.loops.evaluation.test_sets import naming_test_set
from mindgap.metrics.search import Cost, Search

# The search's budget rests on these two, since a loop need not say how large its batches are, or how long its tasks.
MAX_ASSUMED_BATCH_SIZE = 64
MIN_ASSUMED_TASK_STEPS = 100


def search_wants_evaluation(
    search: Search,
    evaluator: Evaluator,
    evaluation_context: Callable[[], AbstractContextManager[dict[str, Network]]],
    steps_by_task: Sequence[int],
    network_count: int,
) -> bool:
    """Let the search score samples if its budget allows, and return whether it wants a full evaluation at this step.

    Args:
        search: The search's state.
        evaluator: Scores the samples.
        evaluation_context: Returns a context that gives the networks, ready to be evaluated.
        steps_by_task: The number of updates in each task so far. The last task is in training.
        network_count: The number of forward passes that one test example costs.
    """
    steps_left = max(0, MIN_ASSUMED_TASK_STEPS - steps_by_task[-1])
    with ExitStack() as stack:
        networks: dict[str, Network] = {}

        def score_samples(indices_by_task: Mapping[int, np.ndarray]) -> Iterator[np.ndarray | None]:
            """Yield the margins of the chosen examples of each task, or None where a full evaluation is needed."""
            if not networks:  # preparing them takes time, so it waits until the search does ask for a sample
                networks.update(stack.enter_context(evaluation_context()))
            for task, indices in indices_by_task.items():
                with naming_test_set(task):
                    margins = evaluator.sample_margins(task, networks, indices)
                yield margins

        cost = Cost(per_example=network_count)
        return search.wants_evaluation(sum(steps_by_task), len(steps_by_task), steps_left, cost, score_samples)


def report_evaluation_to_search(
    search: Search, evaluator: Evaluator, model: nn.Module, step: int, results: Sequence[TaskResult]
) -> None:
    """Tell the search about a full evaluation. It gets the earlier tasks' margins only if all can be sampled."""
    earlier_results = results[:-1]
    margins = []
    if all(evaluator.can_sample(task, model, result) for task, result in enumerate(earlier_results, start=1)):
        margins = [result.margins for result in earlier_results if result.margins is not None]
    example_count = sum(result.examples for result in results)
    search.see_evaluation(step, len(results), example_count, margins)
