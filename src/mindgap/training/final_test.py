"""The one look at the test rows of a run that is otherwise scored on validation rows."""

from itertools import pairwise
from statistics import fmean

from mindgap.data.examples import Examples
from mindgap.evaluation.evaluator import Evaluator
from mindgap.support.errors import UserError
from mindgap.training.observer import Observer


class FinalTest(Observer):
    clock = "evaluation"

    def prepare(self) -> None:
        if lacking := [task.name for task in self.data.sequence.tasks if not len(task.unscored)]:
            raise UserError(f"eval.final_test=true: task '{lacking[0]}' has no test rows. Add some, or leave it out.")

    def observe(self, step: int) -> None:
        if step < self.timeline.total:
            return
        test = Examples(self.data.sequence, "unscored").to(self.strategy.device)
        labels = [test.labels[start:end] for start, end in pairwise(test.bounds)]
        memory_rows = self.data.context.memory.rows(step)
        for network, readouts in self.strategy.readouts_by_network().items():
            by_task = Evaluator(network, readouts, self.data.train, test).predict(len(labels), memory_rows, True)
            for name in readouts:
                right = (answers[name] == own for answers, own in zip(by_task, labels, strict=True))
                self.record.final_test_acc[name] = fmean(100 * int(marks.sum()) / len(marks) for marks in right)
