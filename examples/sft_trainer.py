"""Fine-tune a language model with trl's SFTTrainer and none of its old data, first plainly and then stabilized.

    python examples/sft_trainer.py                                      # a toy model, made here in seconds
    python examples/sft_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct  # a real one

Afterwards, `mindgap report outputs/sft` draws the curves.
"""

import sys

import transformers
from toy_language_model import make_toy_model, python_manual_sentences, train

import mindgap

# The old task is general text, and the new task is to answer sums.
sentences = python_manual_sentences()
general = [{"text": sentence[:120]} for sentence in sentences if len(sentence) > 60]
sums = [{"prompt": f"What is {a} plus {b}?", "completion": f" sum_{a + b}"} for a in range(20) for b in range(20)]
test_sets = {"general": general[:32], "sums": sums[::13]}
training_sums = [example for example in sums if example not in test_sets["sums"]]

if len(sys.argv) > 1:
    model_name = sys.argv[1]
    learning_rate = 2e-4
else:
    model_name = "outputs/toy"
    make_toy_model(general[32:], model_name)
    learning_rate = 5e-3
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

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
