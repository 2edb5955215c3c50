"""Language models with LoRA. Their weights are random, which changes nothing about the time of a step."""

import peft
import tokenizers
import torch
import transformers
from torch import Tensor, nn

import mindgap
from benchmarks.speed import sizes
from benchmarks.speed.clock import DEVICE, seconds_of
from benchmarks.speed.plain import take_step

TEXT_LENGTH = 32
TEXTS_IN_A_BATCH = 4
WARM_UP_STEPS = 2


def add_lora(model: nn.Module) -> nn.Module:
    """Return the model on the device, with adapters of rank 8 on all its linear layers."""
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).to(DEVICE).train()


def random_texts(model: nn.Module, count: int) -> dict[str, Tensor]:
    """Return a batch of random tokens."""
    tokens = torch.randint(model.config.vocab_size, (count, TEXT_LENGTH))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def time_deep_model(scale: int, stabilized: bool) -> float:
    """Return the seconds of steps with replay on a narrow model of 32 layers, where Python's share is largest."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 32, "num_attention_heads": 4}
    model = add_lora(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **shape)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    steps = sizes.sizes_at(scale)["deep_steps"]

    def loss_on_texts() -> Tensor:
        batch = random_texts(model, TEXTS_IN_A_BATCH)
        return model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss

    replay_loss = loss_on_texts
    if stabilized:
        stabilizer = mindgap.Stabilizer(model, optimizer)
        stabilizer.start_task([random_texts(model, TEXTS_IN_A_BATCH) for _ in range(8)], steps=steps)
        replay_loss = stabilizer.replay_loss

    def step() -> None:
        take_step(optimizer, loss_on_texts() + replay_loss())

    seconds_of(step, WARM_UP_STEPS)
    return seconds_of(step, steps)


def deep_replay(scale: int) -> float:
    return time_deep_model(scale, stabilized=False)


def deep_stabilizer(scale: int) -> float:
    return time_deep_model(scale, stabilized=True)


def make_distilgpt2() -> tuple[nn.Module, transformers.PreTrainedTokenizerFast]:
    """Return a model of distilgpt2's shape, and a tokenizer with a vocabulary of its size."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6)
    vocabulary = {f"word{token}": token for token in range(config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="word0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"word{config.eos_token_id}")
    return transformers.GPT2LMHeadModel(config), tokenizer


def time_fine_tune(scale: int, stabilized: bool) -> float:
    """Return the seconds of a Trainer's fine-tune. A stabilized one first writes its own memory, which counts too."""
    model, tokenizer = make_distilgpt2()
    model = add_lora(model)
    steps = sizes.sizes_at(scale)["language_steps"]
    texts = random_texts(model, steps * TEXTS_IN_A_BATCH)
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in texts["input_ids"].tolist()]
    arguments = transformers.TrainingArguments(
        "out/trainer",
        max_steps=steps,
        learning_rate=2e-4,
        per_device_train_batch_size=TEXTS_IN_A_BATCH,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.default_data_collator
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=examples, processing_class=tokenizer)
    if stabilized:  # It evaluates as little as it can, since the plain fine-tune does not evaluate at all.
        test_sets = [examples[:2], examples[2:4]]
        trainer.add_callback(
            mindgap.TrainerWatcher(test_sets, "out/run", switches=[0], every=steps, dense=0, memory="self")
        )
    return seconds_of(trainer.train)


def plain_fine_tune(scale: int) -> float:
    return time_fine_tune(scale, stabilized=False)


def stabilized_fine_tune(scale: int) -> float:
    return time_fine_tune(scale, stabilized=True)


def sample_memory(scale: int) -> float:
    model, tokenizer = make_distilgpt2()
    model.to(DEVICE)
    write_texts = mindgap.sample_memory  # imports it before the clock starts
    return seconds_of(lambda: write_texts(model, tokenizer, sizes.sizes_at(scale)["texts"], TEXT_LENGTH))


def generate(scale: int) -> float:
    model, _ = make_distilgpt2()
    model.to(DEVICE).eval()
    first_tokens = torch.randint(model.config.vocab_size, (sizes.sizes_at(scale)["texts"], 1), device=DEVICE)
    return seconds_of(lambda: model.generate(first_tokens, do_sample=True, top_k=0, max_length=TEXT_LENGTH))
