"""A language model's answers to fixed prompts, before its last task and after it."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn

from mindgap.loops.arguments import texts
from mindgap.loops.evaluation.batch_scorer import Network
from mindgap.loops.evaluation.batches import read_batch
from mindgap.loops.evaluation.label_alignment import find_pairing
from mindgap.loops.language import Tokens, Writer, writing_part
from mindgap.methods.calls import IGNORED, device_of, eager_eval_mode
from mindgap.store.summary import Prompted

ANSWER_TOKENS = 48
# A chat model is always asked these, since a loss on plain text does not show that it has stopped answering.
PLAIN_QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "How do I boil an egg?",
    "Write a sentence about a dog.",
    "Name three planets.",
)


class Prompts:
    def __init__(self, model: nn.Module, tokenizer: Any, prompts: Sequence[str] | None) -> None:
        self._tokenizer, self._own = tokenizer, [] if prompts is None else texts("prompts", prompts)
        template = getattr(getattr(tokenizer, "tokenizer", tokenizer), "chat_template", None)
        chats = template and writing_part(model) is not None
        self.texts = list(dict.fromkeys([*self._own, *(PLAIN_QUESTIONS if chats else ())]))
        self.before: list[tuple[Tokens, list[float]]] = []  # each answer, and the loss of each of its tokens
        if self._own:
            Writer(model, tokenizer)  # refuses now what cannot write

    def note_before(self, network: Network) -> None:
        if self.texts:
            answers = self._answers(network)
            self.before = list(zip(answers, self._losses(network, answers), strict=True))

    def compared(self, network: Network) -> list[Prompted]:
        if not self.before:
            return []
        writer, losses = Writer(network.module, self._tokenizer), self._losses(network, [own for own, _ in self.before])
        return [
            Prompted(
                prompt=prompt,
                before=writer.text(before),
                after=writer.text(after),
                plain=prompt in PLAIN_QUESTIONS,
                surprise=min(1e4, max(new - old for new, old in zip(now, then, strict=True))),
            )
            for prompt, (before, then), after, now in zip(
                self.texts, self.before, self._answers(network), losses, strict=True
            )
        ]

    def _answers(self, network: Network) -> list[Tokens]:
        writer = Writer(network.module, self._tokenizer)
        with eager_eval_mode(network.module, weights=network.weights):
            return writer.write(list(map(writer.opening, self.texts)), ANSWER_TOKENS)

    def _losses(self, network: Network, answers: list[Tokens]) -> list[list[float]]:
        writer, losses = Writer(network.module, self._tokenizer), []
        model = writer.model
        rows = [writer.batch([row]) for row in zip(map(writer.opening, self.texts), answers, strict=True)]
        batches = [read_batch(row, model).to(device_of(model)) for row in rows]
        pairing = find_pairing(model, batches)
        for batch in batches:
            with eager_eval_mode(network.module, weights=network.weights):
                scores, labels = pairing.scoring(model, batch)
            kept = labels != IGNORED
            losses.append(F.cross_entropy(scores[kept].float(), labels[kept], reduction="none").tolist())
        return losses
