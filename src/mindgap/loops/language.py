"""Text that a language model writes itself: a memory where there are no old data, and its answers to prompts."""

import re
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mindgap.loops.arguments import positive, texts
from mindgap.loops.evaluation.batches import Sampled, unwrapped
from mindgap.methods.calls import IGNORED, device_of, eager_eval_mode
from mindgap.support.errors import UserError

BATCH_ROWS = 2  # and so the rows that a Stabilizer replays in a step
WRITTEN_AT_ONCE = 8192  # tokens
Tokens = list[int]


def sample_memory(
    model: nn.Module,
    tokenizer: Any,
    rows: int = 128,
    length: int = 32,
    prompts: Sequence[str] | None = None,
    seed: int = 0,
) -> list[dict[str, Tensor]]:
    """Batches for `Stabilizer.start_task`, which a language model of transformers writes at temperature 1.

    Args:
        length: the tokens of a row, not counting its prompt.
        prompts: texts that the rows continue in turn, or answer if the tokenizer has a chat template. Without them,
            each row starts from a random word; a chat model writes half of its rows as questions and their answers.
        seed: no global random stream is used.
    """
    rows, length = positive("rows", rows), positive("length", length)
    writer = Writer(model, tokenizer, torch.Generator().manual_seed(seed))
    with eager_eval_mode(unwrapped(model)):
        if prompts is not None:
            prompted, free = list(map(writer.opening, islice(cycle(texts("prompts", prompts)), rows))), []
        elif writer.has_encoder:
            raise UserError("An encoder-decoder writes only from an input. Give prompts=[...].")
        else:
            prompted = list(map(writer.opening, writer.questions(rows // 2, length))) if writer.chats else []
            free = writer.random_starts(rows - len(prompted))
        written = [
            *zip(prompted, writer.write(prompted, length), strict=True),
            *zip(free, writer.write(free, max(1, length - max(map(len, free), default=0))), strict=True),
        ]
    return [writer.batch(written[start : start + BATCH_ROWS]) for start in range(0, rows, BATCH_ROWS)]


def writing_part(model: nn.Module) -> Any:
    """The model, or the language model in a wrapper such as a LightningModule."""
    parts = (part for part in unwrapped(model).modules() if hasattr(part, "generate"))
    return next((part for part in parts if getattr(part, "generation_config", None) is not None), None)


class Writer:
    """Draws each token with the `generator`, or else takes the likeliest. Use it while `eager_eval_mode` the model."""

    def __init__(self, model: nn.Module, tokenizer: Any, generator: torch.Generator | None = None) -> None:
        self.model = writing_part(model)
        if self.model is None:
            raise UserError(f"A {type(model).__name__} writes no text. It has to be or hold a model with `generate`.")
        if not hasattr(tokenizer := getattr(tokenizer, "tokenizer", tokenizer), "decode"):  # a processor holds one
            raise UserError(
                "Writing text needs the model's tokenizer: as `tokenizer`, or a Trainer's `processing_class`."
            )
        self.tokenizer, self.generator = tokenizer, generator
        self.chats, self.has_encoder = bool(tokenizer.chat_template), self.model.config.is_encoder_decoder
        ends = self.model.generation_config.eos_token_id
        self.ends = [
            end for end in (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id) if end is not None
        ]
        self.pad = next(token for token in (tokenizer.pad_token_id, *self.ends, 0) if token is not None)

    def opening(self, prompt: str) -> Tokens:
        if not self.chats:
            return self.tokenizer(prompt)["input_ids"]
        return self.tokenizer(self._as_chat(prompt), add_special_tokens=False)["input_ids"]

    def random_starts(self, count: int) -> list[Tokens]:
        """One token each, after whatever the tokenizer puts first."""
        special = set(self.tokenizer.all_special_ids) | set(self.tokenizer.get_added_vocab().values())
        words = [token for token in range(len(self.tokenizer)) if token not in special]
        first = [token for token in self.tokenizer("a")["input_ids"][:1] if token == self.tokenizer.bos_token_id]
        return [
            [*first, words[place]] for place in torch.randint(len(words), (count,), generator=self.generator).tolist()
        ]

    def questions(self, count: int, length: int) -> list[str]:
        """What a chat model writes where the user's turn begins, up to its first question mark or that turn's end."""
        opening = self.tokenizer(self._as_chat("\0").partition("\0")[0], add_special_tokens=False)["input_ids"]
        written = self.write([opening or self.random_starts(1)[0]] * count, length)
        return [re.split(r"(?<=\?)", self.text(tokens))[0].strip() for tokens in written]

    def write(self, openings: Sequence[Tokens], length: int) -> list[Tokens]:
        """What follows each opening, up to `length` tokens or the one that ends it."""
        size = max(1, WRITTEN_AT_ONCE // (length + max(map(len, openings), default=0)))
        return [row for at in range(0, len(openings), size) for row in self._write(openings[at : at + size], length)]

    def text(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def batch(self, rows: Sequence[tuple[Tokens, Tokens]]) -> Sampled:
        """Of openings and what follows them. Only that is scored."""
        inputs = [opening if self.has_encoder else opening + written for opening, written in rows]
        labels = [[IGNORED] * len(opening) * (not self.has_encoder) + written for opening, written in rows]
        return Sampled(self._padded(inputs, "right") | {"labels": _stacked(labels, IGNORED, "right")})

    def _as_chat(self, prompt: str) -> str:
        turns = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def _padded(self, rows: Sequence[Tokens], side: str) -> dict[str, Tensor]:
        masks = [[1] * len(row) for row in rows]
        return {"input_ids": _stacked(rows, self.pad, side), "attention_mask": _stacked(masks, 0, side)}

    def _write(self, openings: Sequence[Tokens], length: int) -> list[Tokens]:
        inputs = self._padded(openings, "right" if self.has_encoder else "left")
        # Whatever the model's generation config says, this is its plain distribution.
        plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        output = self.model.generate(
            **{key: value.to(device_of(self.model)) for key, value in inputs.items()},
            **plain | {"temperature": None, "top_k": None, "top_p": None, "max_length": None},
            max_new_tokens=length,
            eos_token_id=self.ends or None,
            pad_token_id=self.pad,
            use_cache=True,
            return_dict_in_generate=False,
            logits_processor=[self._draw] if self.generator else None,
        )
        rows = output[:, 1 if self.has_encoder else inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in self.ends), None)] for row in rows]

    def _draw(self, _: Tensor, scores: Tensor) -> Tensor:
        """Scores whose highest is a token drawn from these."""
        running = scores.softmax(dim=1).cumsum(dim=1)
        draws = torch.rand(len(scores), 1, generator=self.generator).to(running) * running[:, -1:]
        return torch.zeros_like(scores).scatter(1, torch.searchsorted(running, draws), 1.0)


def _stacked(rows: Sequence[Tokens], fill: int, side: str) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=fill, padding_side=side)
