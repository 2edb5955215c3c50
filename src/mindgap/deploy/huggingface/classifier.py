"""Scoring two text classifiers, whose classes are matched by name, and widening the older one's head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.inputs.classes import ClassIndex, exact_spelling
from mindgap.deploy.gate.inputs.column import quote_all
from mindgap.deploy.gate.table import PairedPredictions
from mindgap.deploy.huggingface.encoding import EncodedText, compute_logits, encode, group_by_length
from mindgap.deploy.huggingface.loading import LoadedModel
from mindgap.deploy.huggingface.scorer import Scorer
from mindgap.deploy.huggingface.texts import TextExample
from mindgap.support.errors import UserError


class ClassifierScorer(Scorer):
    """Compares text classifiers by the class that each predicts. Each model reads the texts with its own tokenizer."""

    def __init__(self, base: LoadedModel, old: Sequence[EncodedText], new: Sequence[EncodedText]) -> None:
        super().__init__(old, new)
        self._base_classes = base.classes
        before = self._predict(base)
        if before is None:
            raise UserError(f"The outputs of {base.name} are not finite numbers.")
        self._before = before

    def evidence(self, model: LoadedModel) -> Evidence:
        """Run a model on the texts, and return the evidence for it against the base model."""
        classes = ClassIndex([self._base_classes, model.classes])
        base_indices = np.array([classes.add(name) for name in self._base_classes])
        model_indices = np.array([classes.add(name) for name in model.classes])
        after = self._predict(model)
        table = PairedPredictions(
            [text.example.shown_text for text in self.texts],
            self.tasks,
            labels=np.array([classes.add(text.example.label) for text in self.texts]),
            before=base_indices[self._before],
            after=model_indices[np.zeros_like(self._before) if after is None else after],
            classes=classes.names,
        )
        return Evidence(
            self.task_names,
            table,
            old_classes={classes.names[index] for index in base_indices},
            failures=["The new model's outputs are not finite numbers."] if after is None else [],
            notes=self.notes,
            has_new_task=self.has_new_task,
        )

    @torch.no_grad()
    def _predict(self, model: LoadedModel) -> np.ndarray | None:
        """Return the position of the model's largest logit for each text, or None if some logit is not finite."""
        texts = encode(model, [text.example for text in self.texts])
        predictions = np.empty(len(texts), int)
        for positions in group_by_length(texts):
            logits = compute_logits(model, [texts[position] for position in positions])
            if not logits.isfinite().all():
                return None
            predictions[positions] = logits.argmax(dim=1).cpu().numpy()
        return predictions


def name_labels(examples: Sequence[TextExample], base: LoadedModel, tuned: LoadedModel) -> list[TextExample]:
    """Return the examples with each label spelled as a model spells that class, or raise if no model has the class.

    The number 3 stands for a class that has no name but transformers' default, LABEL_3. It does not stand for the
    fourth of some named classes, because a data set may number those in another order.
    """
    classes = ClassIndex([base.classes, tuned.classes])
    for model in (base, tuned):
        if len({classes.find(name) for name in model.classes}) < len(model.classes):
            raise UserError(f"{model.name} has two classes of the same name. Correct id2label in its config.json.")
    labels = list(dict.fromkeys(example.label for example in examples))
    indices = {label: classes.find(label) for label in labels}
    if all(index is None for index in indices.values()):
        indices = {label: classes.find(f"LABEL_{exact_spelling(label)}") for label in labels}
    if unknown := [label for label, index in indices.items() if index is None]:
        raise UserError(
            f"Neither model has a class for these labels: {quote_all(unknown)}. Their classes, from id2label in "
            f"config.json, are {quote_all(classes.names)}. Give each label as its name."
        )
    return [replace(example, label=classes.names[indices[example.label] or 0]) for example in examples]


def require_shared_classes(base: LoadedModel, tuned: LoadedModel) -> None:
    """Raise if two classifiers have no class in common, as when the names were not set for one of them."""
    classes = ClassIndex([base.classes])
    if all(classes.find(name) is None for name in tuned.classes):
        raise UserError(
            f"{base.name} has the classes {quote_all(base.classes, 3)}, but {tuned.name} has "
            f"{quote_all(tuned.classes, 3)}. Give a class the same name in id2label of both config.json files."
        )


def widen_head(weights: dict[str, Tensor], base: LoadedModel, tuned: LoadedModel) -> tuple[list[str], Tensor]:
    """Give the base model's `weights` the tuned model's classes, in that model's order.

    A new class gets the mean of the old classes' weights, so the base model never predicts it.

    Returns:
        The names of the head's parameters, and a mask of the new classes.
    """
    classes = ClassIndex([tuned.classes, base.classes])
    positions = [classes.add(name) for name in base.classes]
    if lost := classes.names[len(tuned.classes) :]:
        raise UserError(
            f"{tuned.name} has no output for these classes of {base.name}: {quote_all(lost)}. Keep the old classes in "
            "its head when you fine-tune it."
        )
    linear_layers = [(name, layer) for name, layer in base.module.named_modules() if isinstance(layer, nn.Linear)]
    head_name, head = [(name, layer) for name, layer in linear_layers if layer.out_features == len(base.classes)][-1]
    names = [name for name, _ in head.named_parameters(head_name)]
    for name in names:
        widened = weights[name].mean(dim=0, keepdim=True).repeat_interleave(len(tuned.classes), dim=0)
        widened[positions] = weights[name]
        weights[name] = widened
    is_new_class = torch.ones(len(tuned.classes), dtype=torch.bool)
    is_new_class[positions] = False
    return names, is_new_class
