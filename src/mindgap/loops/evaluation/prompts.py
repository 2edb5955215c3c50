"""Comparing a language model's replies to fixed prompts, before its last task and after it."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn

from mindgap.loops.arguments import parse_texts
from mindgap.loops.evaluation.batches import read_batch
from mindgap.loops.evaluation.label_alignment import find_label_alignment
from mindgap.loops.evaluation.networks import Network
from mindgap.loops.generation import TextGenerator, Tokens, find_generating_model, unwrap_tokenizer
from mindgap.methods.calls import IGNORED_LABEL, device_of, eager_eval_mode
from mindgap.store.summary import PromptReplies

MAX_REPLY_TOKENS = 48
MAX_SURPRISE = 1e4  # nats. The cap keeps an infinite loss out of the summary.
# A chat model is always asked these, since its loss on plain text does not show that it has stopped replying properly.
EVERYDAY_QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "How do I boil an egg?",
    "Write a sentence about a dog.",
    "Name three planets.",
)


class PromptComparison:
    """Records a language model's replies at a task switch, and compares them with its replies at the end.

    Attributes:
        prompts: The user's prompts, followed by the everyday questions for a chat model.
        replies_before: For each prompt, the tokens of the reply at the switch and the loss of each token.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, prompts: Sequence[str] | None) -> None:
        self._tokenizer = tokenizer
        user_prompts = [] if prompts is None else parse_texts("prompts", prompts)
        chat_template = getattr(unwrap_tokenizer(tokenizer), "chat_template", None)
        is_chat_model = chat_template and find_generating_model(model) is not None
        questions = EVERYDAY_QUESTIONS if is_chat_model else ()
        self.prompts = list(dict.fromkeys([*user_prompts, *questions]))
        self.replies_before: list[tuple[Tokens, list[float]]] = []
        if user_prompts:
            TextGenerator(model, tokenizer)  # raises before any training if the model cannot generate text

    def record_replies_before(self, network: Network) -> None:
        """Generate and keep the network's replies, as those to compare with later."""
        if self.prompts:
            replies = self._generate_replies(network)
            self.replies_before = list(zip(replies, self._token_losses(network, replies), strict=True))

    def compare_replies(self, network: Network) -> list[PromptReplies]:
        """Return each prompt with the recorded reply and the network's present one.

        `surprise` is the most that the loss of any token of the recorded reply has risen, in nats.
        """
        if not self.replies_before:
            return []
        generator = TextGenerator(network.module, self._tokenizer)
        losses_after = self._token_losses(network, [reply for reply, _ in self.replies_before])
        replies_after = self._generate_replies(network)
        comparisons = []
        for index, prompt in enumerate(self.prompts):
            reply_before, losses_before = self.replies_before[index]
            largest_rise = max(after - before for after, before in zip(losses_after[index], losses_before, strict=True))
            comparisons.append(
                PromptReplies(
                    prompt=prompt,
                    before=generator.decode(reply_before),
                    after=generator.decode(replies_after[index]),
                    plain=prompt in EVERYDAY_QUESTIONS,
                    surprise=min(MAX_SURPRISE, largest_rise),
                )
            )
        return comparisons

    def _generate_replies(self, network: Network) -> list[Tokens]:
        """Return the network's greedy reply to each prompt."""
        generator = TextGenerator(network.module, self._tokenizer)
        with eager_eval_mode(network.module, weights=network.weights):
            return generator.generate([generator.encode_prompt(prompt) for prompt in self.prompts], MAX_REPLY_TOKENS)

    def _token_losses(self, network: Network, replies: list[Tokens]) -> list[list[float]]:
        """Return the network's cross-entropy on each token of each reply, given that reply's prompt."""
        generator = TextGenerator(network.module, self._tokenizer)
        model = generator.model
        batches = []
        for prompt, reply in zip(self.prompts, replies, strict=True):
            batch = generator.make_batch([(generator.encode_prompt(prompt), reply)])
            batches.append(read_batch(batch, model).to(device_of(model)))
        alignment = find_label_alignment(model, batches)

        losses = []
        for model_batch in batches:
            with eager_eval_mode(network.module, weights=network.weights):
                scores, labels = alignment.scores_and_labels(model, model_batch)
            is_scored = labels != IGNORED_LABEL
            losses.append(F.cross_entropy(scores[is_scored].float(), labels[is_scored], reduction="none").tolist())
        return losses
