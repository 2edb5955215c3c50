"""A replay memory that a language model generates itself, for when its old training data is not available."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.loops.arguments import parse_texts, require_positive_int
from mindgap.loops.evaluation.batches import unwrap_model
from mindgap.loops.generation import TextGenerator
from mindgap.methods.calls import eager_eval_mode
from mindgap.support.errors import UserError

BATCH_SIZE = 2  # by default, this is also how many examples a Stabilizer replays in a step


def sample_memory(
    model: nn.Module,
    tokenizer: Any,
    rows: int = 128,
    length: int = 32,
    prompts: Sequence[str] | None = None,
    seed: int = 0,
) -> list[dict[str, Tensor]]:
    """Let a language model generate its own replay memory, so that it can be protected without any old data.

    The text is sampled at temperature 1, whatever the model's generation config says. A `Stabilizer` replays it with
    distillation only, since cross-entropy would make the model learn its own samples by heart.

    What the model would not generate is not protected. For a language or a skill that matters, give `prompts`, or add
    real data: `sample_memory(...) + real_batches`.

    Args:
        model: A language model of transformers, or a module that holds one.
        tokenizer: The model's tokenizer or processor.
        rows: The number of examples to generate.
        length: The most tokens in an example, not counting its prompt.
        prompts: Texts that the examples continue in turn, or reply to if the tokenizer has a chat template. They steer
            what is protected, and are not scored themselves. An encoder-decoder needs them. Without prompts, each
            example starts from a random token, except that a chat model writes half of them as questions with replies.
        seed: Seeds the sampling. No global random stream is used.

    Returns:
        Batches of two examples, each a dict of `input_ids`, `attention_mask` and `labels`. Pass the list to
        `Stabilizer.start_task`, or as one task's entry in a callback's `memory`.

    Raises:
        UserError: If the model cannot generate text, the tokenizer is missing, or an encoder-decoder has no prompts.

    Example:
        ```python
        import torch
        from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

        import mindgap

        tokenizer = ByT5Tokenizer()  # this and a tiny model stand in for your pretrained ones
        config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
        model = GPT2LMHeadModel(config)

        memory = mindgap.sample_memory(model, tokenizer, rows=8, length=16)
        stabilizer = mindgap.Stabilizer(model, torch.optim.AdamW(model.parameters()))
        stabilizer.start_task(memory, steps=60)
        print(stabilizer.replay_loss())  # add this to your loss in each step
        ```
    """
    example_count = require_positive_int("rows", rows)
    length = require_positive_int("length", length)
    generator = TextGenerator(model, tokenizer, torch.Generator().manual_seed(seed))
    with eager_eval_mode(unwrap_model(model)):
        if prompts is not None:
            prompt_texts = list(islice(cycle(parse_texts("prompts", prompts)), example_count))
            random_prefixes = []
        elif generator.has_encoder:
            raise UserError("An encoder-decoder can only generate text from an input. Give prompts=[...].")
        else:
            prompt_texts = generator.generate_questions(example_count // 2, length) if generator.is_chat_model else []
            random_prefixes = generator.random_prefixes(example_count - len(prompt_texts))

        prompt_prefixes = [generator.encode_prompt(text) for text in prompt_texts]
        replies = generator.generate(prompt_prefixes, length)
        # Unlike a prompt, a random prefix counts towards the example's length.
        remaining_length = max(1, length - max(map(len, random_prefixes), default=0))
        continuations = generator.generate(random_prefixes, remaining_length)

    examples = list(zip(prompt_prefixes + random_prefixes, replies + continuations, strict=True))
    return [generator.make_batch(examples[start : start + BATCH_SIZE]) for start in range(0, example_count, BATCH_SIZE)]
