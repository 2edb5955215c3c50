"""Turning texts into tokens and batches, and running either kind of model on a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mindgap.deploy.gate.inputs.column import quote
from mindgap.deploy.huggingface.loading import LoadedModel
from mindgap.deploy.huggingface.texts import TextExample
from mindgap.loops.generation import max_positions
from mindgap.methods.calls import device_of
from mindgap.support.errors import UserError

MAX_TOKENS = 1024  # of one example
MAX_BATCH_TOKENS = 1024  # A language model's logits for these take 0.2 to 1 GB.


@dataclass(frozen=True)
class EncodedText:
    """An example with its tokens.

    Attributes:
        example: The example as the user gave it.
        inputs: The model's arguments for it, such as `input_ids`.
        first_scored: For a language model, the position of the first token that it is scored on.
        is_cut: Whether the example had too many tokens, so that some were left out.
    """

    example: TextExample
    inputs: dict[str, list[int]]
    first_scored: int = 1
    is_cut: bool = False

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


def encode(model: LoadedModel, examples: Sequence[TextExample]) -> list[EncodedText]:
    """Tokenise examples for a model.

    A text of which a language model has nothing to predict, because it is a single token, is left out.
    """
    tokenizer = model.tokenizer
    limit = min(MAX_TOKENS, tokenizer.model_max_length, max_positions(model.module) or MAX_TOKENS)
    if model.is_classifier:
        return [_encode_for_classifier(example, tokenizer, limit) for example in examples]
    texts = [_encode_for_language_model(example, tokenizer, limit) for example in examples]
    return [text for text in texts if len(text) > text.first_scored]


def _encode_for_classifier(example: TextExample, tokenizer: Any, limit: int) -> EncodedText:
    inputs = tokenizer(example.text, example.text_pair, truncation=True, max_length=limit, return_attention_mask=False)
    return EncodedText(example, dict(inputs), is_cut=len(inputs["input_ids"]) == limit)


def _encode_for_language_model(example: TextExample, tokenizer: Any, limit: int) -> EncodedText:
    """Return the tokens of the prompt and the text. A long prompt loses its start, and a long text its end."""
    if isinstance(example.text, list):
        prompt, tokens = _encode_chat(example, tokenizer)
    elif isinstance(example.prompt, str):
        prompt = tokenizer(example.prompt)["input_ids"]
        tokens = tokenizer(example.prompt + example.text)["input_ids"]
        if tokenizer.eos_token_id not in (None, tokens[-1]):  # Knowing where to stop is part of a completion.
            tokens.append(tokenizer.eos_token_id)
    else:
        prompt = []
        tokens = tokenizer(example.text)["input_ids"]

    # A prompt's last token may merge with the text's first, so the prompt ends where the two lists part.
    are_equal = [first == second for first, second in zip(prompt, tokens, strict=False)]
    prompt_length = [*are_equal, False].index(False)
    start = max(0, min(len(tokens) - limit, prompt_length - limit // 2))
    kept = tokens[start : start + limit]
    return EncodedText(example, {"input_ids": kept}, max(1, prompt_length - start), is_cut=len(kept) < len(tokens))


def _encode_chat(example: TextExample, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens of a chat up to the start of the reply, and the tokens of the whole chat."""
    if not tokenizer.chat_template:
        raise UserError("The data hold chats, but neither model's tokenizer has a chat template. Give plain texts.")
    try:
        prompt = tokenizer.apply_chat_template(example.prompt, tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template([*example.prompt, *example.text], tokenize=False)  # type: ignore[misc]
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(f"The chat template does not accept {quote(example.shown_text)}: {error}") from error
    prompt_tokens, tokens = tokenizer([prompt, whole], add_special_tokens=False)["input_ids"]
    return prompt_tokens, tokens


def group_by_length(texts: Sequence[EncodedText]) -> Iterator[list[int]]:
    """Yield the positions of the texts in batches of similar length, which need little padding."""
    batch: list[int] = []
    for position in sorted(range(len(texts)), key=lambda position: len(texts[position])):
        if batch and (len(batch) + 1) * len(texts[position]) > MAX_BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(position)
    if batch:
        yield batch


def compute_logits(model: LoadedModel, texts: Sequence[EncodedText]) -> Tensor:
    """Run a model on a batch, and return a classifier's logits for each text, or those for each scored token."""
    config = model.module.config
    padding_side = "left" if model.is_classifier and getattr(config, "summary_type", None) == "last" else "right"

    def pad(sequences: list[list[int]], value: int) -> Tensor:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        return pad_sequence(tensors, True, value, padding_side).to(device_of(model.module))

    pad_token = config.pad_token_id if model.is_classifier else 0
    inputs = {
        name: pad([text.inputs[name] for text in texts], pad_token if name == "input_ids" else 0)
        for name in texts[0].inputs
    }
    inputs["attention_mask"] = pad([[1] * len(text) for text in texts], 0)
    if model.is_classifier:
        return model.module(**inputs).logits

    # The logits at one position are for the token at the next. Those of a prompt that all texts have are not computed.
    first_needed = min(text.first_scored for text in texts) - 1
    needed_count = inputs["input_ids"].shape[1] - first_needed
    logits = model.module(**inputs, use_cache=False, logits_to_keep=needed_count).logits[:, -needed_count:]
    is_scored = pad([[0] * (text.first_scored - 1) + [1] * (len(text) - text.first_scored) + [0] for text in texts], 0)
    return logits[is_scored[:, first_needed:].bool()]
