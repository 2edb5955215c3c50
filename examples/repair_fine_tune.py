"""Audit the checkpoints of a language model that was fine-tuned without mindgap, and undo what it forgot.

    python examples/repair_fine_tune.py                        # a toy model, made here in seconds
    python examples/repair_fine_tune.py distilbert/distilgpt2  # a real one

The pages are `outputs/fine_tune/audit/check.html` and `outputs/fine_tune/repaired/check.html`.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd
import transformers
from toy_language_model import make_toy_model, python_manual_sentences, train

import mindgap

folder = Path("outputs/fine_tune")
shutil.rmtree(folder, ignore_errors=True)

if len(sys.argv) > 1:
    base = sys.argv[1]
    learning_rate = 2e-4
else:
    base = str(folder / "base")
    make_toy_model([{"text": sentence[:120]} for sentence in python_manual_sentences() if len(sentence) > 60], base)
    learning_rate = 2e-3

# This stands for someone else's fine-tune. All that is left of it is the Trainer's output folder and its data.
sums = [{"prompt": f"What is {a} plus {b}?", "completion": f" sum_{a + b}"} for a in range(20) for b in range(20)]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
train(model, tokenizer, sums, steps=40, learning_rate=learning_rate, folder=folder / "trainer", save_steps=10)
new_data = pd.DataFrame(sums)  # or the path of a table

# There are no old data, so the base model writes its own.
audit = mindgap.compare(base, folder / "trainer", new_data=new_data, out=folder / "audit")
audit.show()

# A few short texts measure the toy model's accuracy only to within a point, so the default limit would be met by luck.
verdict = mindgap.repair(folder / "trainer", folder / "repaired", base=base, new_data=new_data, max_drop=3)
verdict.show()
if not verdict:
    sys.exit(verdict.exit_code)

generate = transformers.pipeline("text-generation", str(verdict.folder))
print(generate("What is 3 plus 4?", max_new_tokens=6, do_sample=False)[0]["generated_text"])
