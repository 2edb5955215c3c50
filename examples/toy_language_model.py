"""A toy language model that is trained in seconds, for the examples that would otherwise need a download."""

from pydoc_data.topics import topics

import tokenizers
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer


def python_manual_sentences():
    """Return the sentences of the manual that comes with Python. They stand for what the model already knows."""
    pages = dict.fromkeys(topics.values())  # without duplicates
    words = " ".join(pages).split()
    return " ".join(words).split(". ")


def train(model, tokenizer, examples, steps, learning_rate, callbacks=None, folder="outputs/sft", save_steps=None):
    """Train with an ordinary SFTTrainer. With `save_steps`, it saves checkpoints in the folder."""
    arguments = SFTConfig(
        folder,
        max_steps=steps,
        learning_rate=learning_rate,
        per_device_eval_batch_size=32,
        pad_to_multiple_of=None,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="steps" if save_steps else "no",
        save_steps=save_steps or 0,
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(examples)
    SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=callbacks).train()


def make_toy_model(examples, folder):
    """Train a tokenizer and a tiny Llama on examples with a `text`, and save both in the folder."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(python_manual_sentences(), vocab_size=500, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>")
    config = transformers.LlamaConfig(
        vocab_size=500,
        eos_token_id=0,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(config)
    train(model, tokenizer, examples, steps=150, learning_rate=0.02)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
