"""Fine-tune a language model with trl's SFTTrainer and none of its old data, first plainly and then stabilized.

    python examples/sft_trainer.py                                      # a toy model, made here in seconds
    python examples/sft_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct  # a real one

Afterwards, `mindgap report outputs/sft` draws the curves.
"""

import sys
from pydoc_data.topics import topics

import tokenizers
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import mindgap


def python_manual_sentences():
    """Return the sentences of the manual that comes with Python. They stand for what the model already knows."""
    pages = dict.fromkeys(topics.values())  # without duplicates
    words = " ".join(pages).split()
    return " ".join(words).split(". ")


def train(model, tokenizer, examples, steps, learning_rate, callbacks=None):
    """Train with an ordinary SFTTrainer."""
    arguments = SFTConfig(
        "outputs/sft",
        max_steps=steps,
        learning_rate=learning_rate,
        per_device_eval_batch_size=32,
        pad_to_multiple_of=None,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(examples)
    SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=callbacks).train()


def make_toy_model(sentences, examples, folder):
    """Train a tokenizer and a tiny Llama, save the model in the folder, and return the tokenizer."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(sentences, vocab_size=500, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>")
    config = transformers.LlamaConfig(
        vocab_size=500,
        eos_token_id=0,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    train(model, tokenizer, examples, steps=150, learning_rate=0.02)
    model.save_pretrained(folder)
    return tokenizer


# The old task is general text, and the new task is to answer sums.
sentences = python_manual_sentences()
general = [{"text": sentence[:120]} for sentence in sentences if len(sentence) > 60]
sums = [{"prompt": f"What is {a} plus {b}?", "completion": f" sum_{a + b}"} for a in range(20) for b in range(20)]
test_sets = {"general": general[:32], "sums": sums[::13]}
training_sums = [example for example in sums if example not in test_sets["sums"]]

if len(sys.argv) > 1:
    model_name = sys.argv[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    learning_rate = 2e-4
else:
    model_name = "outputs/toy"
    tokenizer = make_toy_model(sentences, general[32:], model_name)
    learning_rate = 5e-3

# Without a memory, the callback only measures. With "self", the model first writes texts of its own to replay.
memories = {"plain": None, "stabilized": "self"}
for name, memory in memories.items():
    callback = mindgap.TrainerWatcher(
        test_sets,
        f"outputs/sft/{name}",
        name=name,
        switches=[0],  # the model already knows the first task, so the second starts at step 0
        memory=memory,
        dense=5,  # evaluate after each of the first 5 steps,
        every=10,  # and then after every tenth
        prompts=["A list is"],  # the model's replies to these are recorded
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    train(model, tokenizer, training_sums, steps=40, learning_rate=learning_rate, callbacks=[callback])

    loss = callback.watcher.summary["measures"]["loss"]
    print(f"{name}: general loss up by {loss['worst_drop']:.2f} at worst; sums end at {loss['final'][1]:.2f}")
