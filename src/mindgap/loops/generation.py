"""Generating text with a language model of transformers, whatever its generation config says."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mindgap.loops.evaluation.batches import SampledBatch, unwrap_model
from mindgap.methods.calls import IGNORED_LABEL, device_of
from mindgap.models.eval_mode import preserve_state
from mindgap.support.errors import UserError

Tokens = list[int]

MAX_TOKENS_PER_CALL = 8192  # in one call of `generate`, over all its sequences and including their prefixes


def find_generating_model(model: nn.Module) -> Any:
    """Return the model, or the module inside a wrapper such as a LightningModule, that generates text. Else None."""
    for module in unwrap_model(model).modules():
        if hasattr(module, "generate") and getattr(module, "generation_config", None) is not None:
            return module
    return None


def unwrap_tokenizer(tokenizer: Any) -> Any:
    """Return the tokenizer inside a multimodal processor, or the argument itself if it is not one."""
    return getattr(tokenizer, "tokenizer", tokenizer)


def max_positions(model: Any) -> int | None:
    """Return the most tokens that a model of transformers can read at once, or None if its config names no limit."""
    positions = getattr(model.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    for name, layer in model.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return positions - layer.padding_idx - 1  # RoBERTa counts its positions from after the padding's.
    return positions


class TextGenerator:
    """Continues token sequences with a language model. The caller has to put the model in eval mode.

    Args:
        model: A model with `generate`, or a module that holds one.
        tokenizer: Its tokenizer or processor.
        rng: The random stream for sampling at temperature 1. Without one, each token is the likeliest.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, rng: torch.Generator | None = None) -> None:
        self.model = find_generating_model(model)
        if self.model is None:
            raise UserError(
                f"A {type(model).__name__} cannot generate text. It has to be or hold a model with `generate`."
            )
        self._tokenizer = unwrap_tokenizer(tokenizer)
        if not hasattr(self._tokenizer, "decode"):
            raise UserError(
                "Generating text needs the model's tokenizer. Give it as `tokenizer`, or as a Trainer's "
                "`processing_class`."
            )
        self._rng = rng
        self.is_chat_model = bool(self._tokenizer.chat_template)
        self.has_encoder = self.model.config.is_encoder_decoder
        self._max_tokens = None if self.has_encoder else max_positions(self.model)  # of a prompt with its reply

        model_ends = self.model.generation_config.eos_token_id
        if not isinstance(model_ends, list):
            model_ends = [model_ends]
        self._end_tokens = [token for token in (*model_ends, self._tokenizer.eos_token_id) if token is not None]
        pad_candidates = (self._tokenizer.pad_token_id, *self._end_tokens, 0)
        self._pad_token = next(token for token in pad_candidates if token is not None)

    def encode_prompt(self, prompt: str) -> Tokens:
        """Return the tokens of a prompt. For a chat model, it is the user's turn and the start of the reply.

        A prompt that would leave little room for a reply loses its start.
        """
        if self.is_chat_model:
            tokens = self._tokenizer(self._apply_chat_template(prompt), add_special_tokens=False)["input_ids"]
        else:
            tokens = self._tokenizer(prompt)["input_ids"]
        return tokens[-(3 * self._max_tokens // 4) :] if self._max_tokens else tokens

    def decode(self, tokens: Tokens) -> str:
        """Return the text of the tokens, without the special ones."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def random_prefixes(self, count: int) -> list[Tokens]:
        """Return `count` prefixes of one random ordinary token each, after the start token if the tokenizer adds it."""
        tokenizer = self._tokenizer
        special_tokens = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
        ordinary_tokens = [token for token in range(len(tokenizer)) if token not in special_tokens]
        adds_start_token = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        start = [tokenizer.bos_token_id] if adds_start_token else []
        choices = torch.randint(len(ordinary_tokens), (count,), generator=self._rng).tolist()
        return [[*start, ordinary_tokens[choice]] for choice in choices]

    def generate_questions(self, count: int, length: int) -> list[str]:
        """Let a chat model write the user's turn `count` times, each up to its first question mark or its end."""
        marker = "\0"
        text_before_user_message = self._apply_chat_template(marker).partition(marker)[0]
        prefix = self._tokenizer(text_before_user_message, add_special_tokens=False)["input_ids"]
        if not prefix:
            prefix = self.random_prefixes(1)[0]
        turns = self.generate([prefix] * count, length)
        return [re.split(r"(?<=\?)", self.decode(turn))[0].strip() for turn in turns]

    def generate(self, prefixes: Sequence[Tokens], length: int) -> list[Tokens]:
        """Return the continuation of each prefix: `length` tokens, or fewer up to and including an end token."""
        longest_prefix = max(map(len, prefixes), default=0)
        if self._max_tokens:
            length = max(1, min(length, self._max_tokens - longest_prefix))
        batch_size = max(1, MAX_TOKENS_PER_CALL // (length + longest_prefix))
        continuations = []
        for start in range(0, len(prefixes), batch_size):
            continuations += self._generate_batch(prefixes[start : start + batch_size], length)
        return continuations

    def make_batch(self, examples: Sequence[tuple[Tokens, Tokens]]) -> SampledBatch:
        """Return a padded batch of `(prefix, continuation)` examples, whose labels score only the continuations."""
        inputs = []
        labels = []
        for prefix, continuation in examples:
            if self.has_encoder:
                inputs.append(prefix)
                labels.append(continuation)
            else:
                inputs.append(prefix + continuation)
                labels.append([IGNORED_LABEL] * len(prefix) + continuation)
        return SampledBatch(self._padded_inputs(inputs, "right") | {"labels": _pad(labels, IGNORED_LABEL, "right")})

    def _apply_chat_template(self, prompt: str) -> str:
        turns = [{"role": "user", "content": prompt}]
        return self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def _padded_inputs(self, sequences: Sequence[Tokens], padding_side: str) -> dict[str, Tensor]:
        masks = [[1] * len(sequence) for sequence in sequences]
        return {
            "input_ids": _pad(sequences, self._pad_token, padding_side),
            "attention_mask": _pad(masks, 0, padding_side),
        }

    def _generate_batch(self, prefixes: Sequence[Tokens], length: int) -> list[Tokens]:
        """Continue all the prefixes in one call of the model's `generate`."""
        inputs = self._padded_inputs(prefixes, "right" if self.has_encoder else "left")
        with self._plain_generation_config():
            output = self.model.generate(
                **{name: tensor.to(device_of(self.model)) for name, tensor in inputs.items()},
                max_new_tokens=length,
                logits_processor=[self._sample_next_token] if self._rng else None,
            )
        # The output begins with the decoder's start token, or else with the prefix.
        first_new_position = 1 if self.has_encoder else inputs["input_ids"].shape[1]
        return [self._cut_after_end(tokens) for tokens in output[:, first_new_position:].tolist()]

    @contextmanager
    def _plain_generation_config(self) -> Iterator[None]:
        """Give the model a generation config for greedy decoding from its unmodified scores, and then its own again.

        Passing a config to `generate` would not do, since that fills every unset value from the model's own.
        """
        own_config = self.model.generation_config
        plain_config = type(own_config)(
            bos_token_id=own_config.bos_token_id,
            eos_token_id=self._end_tokens or None,
            pad_token_id=self._pad_token,
            use_cache=True,
        )
        if self.has_encoder:  # A translation model is told its target language by the first tokens.
            plain_config.decoder_start_token_id = own_config.decoder_start_token_id
            plain_config.forced_bos_token_id = own_config.forced_bos_token_id
        with preserve_state(self.model):
            for module in self.model.modules():
                if "generation_config" in vars(module):  # peft's wrapper may have one beside the model's.
                    module.generation_config = plain_config
            yield

    def _cut_after_end(self, tokens: Tokens) -> Tokens:
        """Return the tokens up to and including the first end token."""
        for position, token in enumerate(tokens):
            if token in self._end_tokens:
                return tokens[: position + 1]
        return tokens

    def _sample_next_token(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Sample a token for each sequence, and return one-hot scores that make greedy decoding pick it.

        This logits processor replaces the sampling of `generate`, which would use torch's global random stream.
        """
        cumulative = scores.softmax(dim=1).cumsum(dim=1)
        draws = torch.rand(len(scores), 1, generator=self._rng).to(cumulative) * cumulative[:, -1:]
        return torch.zeros_like(scores).scatter(1, torch.searchsorted(cumulative, draws), 1.0)


def _pad(sequences: Sequence[Tokens], fill: int, padding_side: str) -> Tensor:
    """Return the sequences as one (sequences, longest length) tensor, padded with `fill`."""
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return pad_sequence(tensors, batch_first=True, padding_value=fill, padding_side=padding_side)
