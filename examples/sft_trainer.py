"""Fine-tune a language model under trl's SFTTrainer with none of its old data, plainly and stabilized.

    python examples/sft_trainer.py                                      # a toy model, made here in seconds
    python examples/sft_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct  # a real one

Then: mindgap report outputs/sft"""

import sys
from pydoc_data.topics import topics

import tokenizers
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import mindgap

sentences = " ".join(" ".join(dict.fromkeys(topics.values())).split()).split(". ")
general = [{"text": sentence[:120]} for sentence in sentences if len(sentence) > 60]  # Python's manual
sums = [{"prompt": f"What is {a} plus {b}?", "completion": f" sum_{a + b}"} for a in range(20) for b in range(20)]


def train(model, rows, steps, rate, *callbacks):
    options = {"max_steps": steps, "learning_rate": rate, "per_device_eval_batch_size": 32, "pad_to_multiple_of": None}
    options |= {"bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False, "save_strategy": "no"}
    arguments = SFTConfig("outputs/sft", disable_tqdm=True, **options)
    SFTTrainer(
        model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=list(callbacks)
    ).train()


if len(sys.argv) > 1:
    deployed, tokenizer, rate = sys.argv[1], transformers.AutoTokenizer.from_pretrained(sys.argv[1]), 2e-4
else:
    pieces, rate = tokenizers.ByteLevelBPETokenizer(), 5e-3
    pieces.train_from_iterator(sentences, vocab_size=500, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    toy = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, eos_token_id=0, **sizes))
    train(toy, general[32:], 150, 0.02)
    toy.save_pretrained(deployed := "outputs/toy")

tests = {"general": general[:32], "sums": sums[::13]}
for name, memory in (("plain", None), ("stabilized", "self")):
    # switches=[0]: the model already knows the first task, so this train() is the second.
    options = {"name": name, "switches": [0], "memory": memory, "dense": 5, "every": 10, "prompts": ["A list is"]}
    watch = mindgap.TrainerWatcher(tests, f"outputs/sft/{name}", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(deployed, dtype="float32")
    train(model, [row for row in sums if row not in tests["sums"]], 40, rate, watch)
    loss = watch.watcher.summary["measures"]["loss"]
    print(f"{name}: general loss up by {loss['worst_drop']:.2f} at worst; sums end at {loss['final'][1]:.2f}")
