"""What the scorers of language models and of classifiers share."""

from collections.abc import Sequence

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.huggingface.encoding import EncodedText
from mindgap.deploy.huggingface.loading import LoadedModel

NEW_TASK = "new data"


class Scorer:
    """Holds the base model's results on some test texts, and compares any other model with them.

    Attributes:
        texts: The old texts, followed by the new ones.
        has_new_task: Whether there are new texts. They make up the last task.
        task_names: The name of each task.
        tasks: The number of each text's task, counting from 1.
        notes: Remarks on the texts.
    """

    def __init__(self, old: Sequence[EncodedText], new: Sequence[EncodedText]) -> None:
        self.texts = [*old, *new]
        self.has_new_task = bool(new)
        old_tasks = sorted({text.example.task for text in old})
        self.task_names = [*old_tasks, NEW_TASK] if new else old_tasks
        number_of = {name: number for number, name in enumerate(old_tasks, start=1)}
        self.tasks = np.array([number_of[text.example.task] for text in old] + [len(self.task_names)] * len(new))
        self.notes = []
        if cut := [text for text in self.texts if text.is_cut]:
            self.notes.append(f"{len(cut):,} of {len(self.texts):,} texts were cut to {len(cut[0]):,} tokens.")

    def evidence(self, model: LoadedModel) -> Evidence:
        """Run a model on the texts, and return the evidence for it against the base model."""
        raise NotImplementedError
