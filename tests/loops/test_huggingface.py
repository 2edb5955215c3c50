"""TrainerWatcher under a real Trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, SequentialSampler

import mindgap
from mindgap.loops.callbacks.huggingface import TrainerWatcher
from mindgap.loops.stabilizer import Stabilizer
from mindgap.store.folder import read_history

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]
collate = transformers.default_data_collator
RATE, CLIP = 0.5, 0.05


def rows(task, count=16):
    tokens = torch.randint(2, 12, (count, 5), generator=torch.Generator().manual_seed(task))
    return [{"input_ids": own.tolist(), "label": int(own[task] % 3), "text": "unused"} for own in tokens]


TASKS = [rows(task) for task in range(3)]


def build(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=12, num_labels=3, **sizes))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return SequentialSampler(self.train_dataset)


def trainer(model, data, *callbacks, **more):
    """Updates of two batches of 4 rows, so two to an epoch."""
    options = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "max_grad_norm": CLIP}
    options |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "save_strategy": "no"}
    options |= {"gradient_accumulation_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return InOrder(
        model, transformers.TrainingArguments("out", **options | more), collate, data, callbacks=[*callbacks]
    )


def weights(model):
    return torch.cat([value.flatten().float() for value in model.state_dict().values()])


def correct(model, task):
    batch = collate(task)
    return int((model.eval()(input_ids=batch["input_ids"]).logits.argmax(1) == batch["labels"]).sum())


class Rows(Dataset):
    def __len__(self):
        return len(TASKS[1])

    def __getitem__(self, index):
        return TASKS[1][index]


def test_watching_counts_updates_and_changes_nothing():
    watched, alone = build(dropout=0.3), build(dropout=0.3)
    callback = TrainerWatcher([TASKS[0], Rows(), DataLoader(TASKS[2], 5, collate_fn=collate)], "out", dense=2)
    for task in TASKS:
        trainer(watched, task, callback).train()
        trainer(alone, task).train()
    history = read_history(Path("out/history.csv"))
    assert (sorted({row.step for row in history}), callback.served) == ([4, 5, 6, 8, 9, 10, 12], watched)
    assert [(row.correct, row.total) for row in history[-3:]] == [(correct(alone, task), 16) for task in TASKS]
    assert torch.equal(weights(watched), weights(alone))


def plain_loop(model, tasks, weight, one_call):
    """What stabilizing under the Trainer has to equal, if that gives an update's mean loss this `weight`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    stabilizer, norms = Stabilizer(model, optimizer, replay_size=4), []
    for task in (1, 2):
        stabilizer.start_task([collate(earlier[:4]) for earlier in tasks[:task]], steps=10)
        for start in [0, 8] * 5:
            optimizer.zero_grad()
            (weight * (model(**collate(tasks[task][start : start + 8])).loss + stabilizer.replay_loss())).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP))
            optimizer.step()
        if not one_call or task == 2:
            stabilizer.load_served()
            stabilizer = Stabilizer(model, optimizer, replay_size=4)
    assert max(norms) > 2 * CLIP


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=12, initializer_range=0.5, **sizes))


@pytest.mark.parametrize(
    ("divides", "calls"), [("trainer", "new trainers"), ("nobody", "one trainer"), ("model", "one call")]
)
def test_stabilizing_equals_a_plain_loop(divides, calls, monkeypatch):
    """`divides` says who turns the sum over an update's two batches into a mean."""
    monkeypatch.setattr("mindgap.methods.averaging.WINDOWS_PER_TASK", 3)  # else ten steps leave nothing to average
    make, tasks = build, TASKS
    if divides == "model":
        make, tasks = (
            language_model,
            [[dict.fromkeys(("input_ids", "labels"), r["input_ids"]) for r in t] for t in TASKS],
        )
    model, expected = make(), make()
    model.accepts_loss_kwargs = divides != "trainer"
    plain_loop(expected, tasks, 2 if divides == "nobody" else 1, calls == "one call")
    memory, switches = [task[:4] for task in tasks[:2]], [0, 10] if calls == "one call" else [0]
    callback = TrainerWatcher(tasks, "run", switches=switches, memory=memory, stabilizer={"replay_size": 4}, dense=1)
    if calls == "one call":
        trainer(model, tasks[1] * 5 + tasks[2] * 5, callback, num_train_epochs=1).train()
    else:
        own = trainer(model, tasks[1], callback, num_train_epochs=5)
        own.train()
        own = own if calls == "one trainer" else trainer(model, None, callback, num_train_epochs=5)
        own.train_dataset = tasks[2]
        own.train()
    assert (weights(model) - weights(make())).abs().max() > 1e-4
    assert torch.allclose(weights(model), weights(expected), atol=1e-5)
    assert torch.allclose(weights(callback.served), weights(expected), atol=1e-5)
    summary = callback.watcher.summary
    assert (summary["steps"], list(summary["by_readout"])) == ([0, 10, 10], ["served", "head"])
    if divides != "model":
        assert summary["metrics"]["final_acc_per_task"] == [100 * correct(expected, task) / 16 for task in tasks]


def test_replay_is_scaled_with_the_loss_under_a_grad_scaler():
    results = []
    for scaled in (False, True):
        model = build()
        own = trainer(model, TASKS[1], TrainerWatcher(TASKS[:2], "run", switches=[0], memory=[TASKS[0]]))
        if scaled:  # as fp16 does on a GPU
            own.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            own.accelerator.unscale_gradients = lambda own=own: own.accelerator.scaler.unscale_(own.optimizer.optimizer)
        own.train()
        assert (own.optimizer.scaler is not None) == scaled
        results.append(weights(model))
    assert torch.allclose(*results, atol=1e-5)


def test_lora_in_bf16_with_a_first_task_that_is_trained():
    model = peft.get_peft_model(build(), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    callback = TrainerWatcher(TASKS[:2], "run", memory=[TASKS[0]])
    for task in TASKS[:2]:
        trainer(model, task, callback, bf16=True, optim="adamw_torch", learning_rate=0.05).train()
    inputs = collate(TASKS[0])["input_ids"]
    served = callback.served(input_ids=inputs).logits
    with torch.no_grad():
        model.base_model.model.classifier.modules_to_save.default.bias += 5
    assert torch.equal(callback.served(input_ids=inputs).logits, served)  # it runs on its own weights
    assert (callback.watcher.summary["steps"], callback.watcher.summary["status"] != "diverged") == ([4, 4], True)


def test_refusals():
    with pytest.raises(mindgap.UserError, match="a list of 2"):
        TrainerWatcher(TASKS, "run", memory=TASKS[0])
    with pytest.raises(mindgap.UserError, match="no use without a memory"):
        TrainerWatcher(TASKS, "run", stabilizer={"rank": 4})
    trainer(build(), TASKS[0], save_strategy="steps", save_steps=2).train()
    with pytest.raises(mindgap.UserError, match=r"lacks mindgap\.pt"):
        trainer(build(), TASKS[0], TrainerWatcher(TASKS, "run")).train(resume_from_checkpoint="out/checkpoint-2")


@pytest.mark.slow
def test_transformers_stays_optional():
    code = "import sys, lightning; sys.modules['transformers'] = sys.modules['peft'] = None\n"
    code += "from mindgap import *; import mindgap.loops.callbacks.huggingface"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
