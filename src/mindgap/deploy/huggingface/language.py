"""Scoring two causal language models on the same tokens, and letting the old one write its own old data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.table import PairedTexts
from mindgap.deploy.gate.text_statistics import loss_changes
from mindgap.deploy.huggingface.encoding import EncodedText, compute_logits, group_by_length
from mindgap.deploy.huggingface.loading import LoadedModel, add_new_tokens
from mindgap.deploy.huggingface.scorer import Scorer
from mindgap.deploy.huggingface.texts import TextExample
from mindgap.loops.evaluation.networks import Network
from mindgap.loops.evaluation.prompts import PromptComparison
from mindgap.loops.language import sample_memory
from mindgap.methods.calls import IGNORED_LABEL
from mindgap.support.errors import UserError

SELF_WRITTEN_TASK = "self-written text"
SELF_WRITTEN_TOKENS = 32
SELF_WRITTEN_NOTE = (
    "There were no old data, so the old model wrote its own. They cannot show the loss of a skill or a language that "
    "it would not use unprompted. To test those, give OLD_DATA."
)
SAMPLE_TEXT = "Two tokenizers have to agree on this: Café No. 1234,\n  isn't it?"
PROMPTS_OF_EACH_KIND = 3
MAX_PROMPT_TOKENS = 200
OPENING_WORDS = 8  # A plain text becomes a prompt by giving only its first words.


class _TextScores(NamedTuple):
    """A model's total loss on one text, and whether its likeliest token is the right one at each scored position."""

    loss: float
    is_right: np.ndarray


class LanguageScorer(Scorer):
    """Compares language models by their loss and their accuracy on each token, and by their replies."""

    def __init__(
        self, base: LoadedModel, old: Sequence[EncodedText], new: Sequence[EncodedText], with_replies: bool = True
    ) -> None:
        super().__init__(old, new)
        self._before = self._score(base)
        self._vocabulary_size = len(base.tokenizer)
        self._prompts = None
        if with_replies:
            prompts = [*_prompts_from(old), *_prompts_from(new)]
            self._prompts = PromptComparison(base.module, base.tokenizer, prompts or None)
            self._prompts.record_replies_before(Network(base.module, {}))

    def evidence(self, model: LoadedModel) -> Evidence:
        """Run a model on the texts, and return the evidence for it against the base model."""
        pairs = list(zip(self._before, self._score(model), strict=True))
        table = PairedTexts(
            [text.example.shown_text for text in self.texts],
            self.tasks,
            token_counts=np.array([len(before.is_right) for before, _ in pairs]),
            right_before=np.array([before.is_right.sum() for before, _ in pairs]),
            right_after=np.array([after.is_right.sum() for _, after in pairs]),
            turned_wrong=np.array([(before.is_right & ~after.is_right).sum() for before, after in pairs]),
            loss_before=np.array([before.loss for before, _ in pairs]),
            loss_after=np.array([after.loss for _, after in pairs]),
            vocabulary_size=self._vocabulary_size,
        )
        return Evidence(
            self.task_names,
            table,
            measures=loss_changes(table, self.task_names, self.has_new_task),
            notes=self.notes,
            has_new_task=self.has_new_task,
            replies=self._prompts.compare_replies(Network(model.module, {})) if self._prompts else (),
        )

    @torch.no_grad()
    def _score(self, model: LoadedModel) -> list[_TextScores]:
        scores = {}
        for positions in group_by_length(self.texts):
            batch = [self.texts[position] for position in positions]
            logits = compute_logits(model, batch)
            labels_by_text = [torch.tensor(text.inputs["input_ids"][text.first_scored :]) for text in batch]
            labels = torch.cat(labels_by_text).to(logits.device)
            sizes = list(map(len, labels_by_text))
            losses = F.cross_entropy(logits, labels, reduction="none").cpu().split(sizes)
            are_right = (logits.argmax(dim=1) == labels).cpu().split(sizes)
            for position, loss, is_right in zip(positions, losses, are_right, strict=True):
                scores[position] = _TextScores(float(loss.sum()), is_right.numpy())
        return [scores[position] for position in range(len(self.texts))]


def _prompts_from(texts: Sequence[EncodedText]) -> list[str]:
    """Return a few short prompts from the user's examples, whose replies the pages show."""
    prompts = []
    for text in texts:
        example = text.example
        if example.task == SELF_WRITTEN_TASK and example.prompt:
            return []  # A chat model is asked everyday questions anyway.
        if isinstance(example.prompt, list):
            prompt = str(example.prompt[-1].get("content") or "")
        else:
            prompt = example.prompt or " ".join(str(example.text).split()[:OPENING_WORDS])
        if prompt.strip() and not text.is_cut and text.first_scored < MAX_PROMPT_TOKENS:
            prompts.append(prompt)
    return prompts[:PROMPTS_OF_EACH_KIND]


def write_own_texts(model: LoadedModel, count: int) -> list[EncodedText]:
    """Let a language model write texts, as it does for a Stabilizer's memory."""
    texts = []
    for batch in sample_memory(model.module, model.tokenizer, count, SELF_WRITTEN_TOKENS):
        for padded, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
            tokens = padded[mask.bool()].tolist()
            first_scored = int((labels != IGNORED_LABEL).int().argmax())
            has_prompt = first_scored > 2  # Any other text starts from a random token, after a start token.
            start = first_scored if has_prompt else 0
            prompt = " ".join(model.tokenizer.decode(tokens[:start], skip_special_tokens=True).split())
            text = model.tokenizer.decode(tokens[start:], skip_special_tokens=True)
            example = TextExample(text, prompt or None, task=SELF_WRITTEN_TASK)
            texts.append(EncodedText(example, {"input_ids": tokens}, first_scored))
    return texts


def match_vocabularies(base: LoadedModel, tuned: LoadedModel) -> None:
    """Give the base model any tokens that were added for the tuned one. Raise if their tokens differ in another way."""

    def tokens_of_sample(model: LoadedModel) -> list[int]:
        tokens = model.tokenizer(SAMPLE_TEXT)["input_ids"]
        return tokens[:-1] if tokens[-1] == model.tokenizer.eos_token_id else tokens  # An end token changes no other.

    if tokens_of_sample(base) != tokens_of_sample(tuned) or not add_new_tokens(base, tuned):
        raise UserError(
            f"{base.name} and {tuned.name} have different tokenizers, so their losses on a token cannot be compared. "
            "Evaluate both with lm-evaluation-harness, and compare its logs."
        )
