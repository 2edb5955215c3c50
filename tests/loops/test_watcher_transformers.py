"""Real transformers and peft models, built from configs."""

import copy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import mindgap
from mindgap.store.folder import read_history

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("no_figures")
VOCABULARY, PAD = 7, 1
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
SIZES |= {"vocab_size": VOCABULARY, "pad_token_id": PAD, "initializer_range": 1.0, "num_labels": 3}


def build(kind, seed):
    torch.manual_seed(seed)
    if "causal" in kind:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    elif kind == "tagger":
        model = transformers.BertForTokenClassification(transformers.BertConfig(**SIZES))
    else:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    if "lora" in kind:
        task = "CAUSAL_LM" if "causal" in kind else "SEQ_CLS"
        model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))
    return model


def texts(kind):
    """(tokens, labels) of several lengths, where the first two tokens of each are not scored."""
    random = np.random.default_rng(0)
    for length in random.integers(3, 9, 24):
        tokens = torch.tensor(random.integers(2, VOCABULARY, length))
        labels = tokens.clone() if "causal" in kind else tokens % 3
        labels[:2] = -100
        yield tokens, labels[-1] if "classifier" in kind else labels


def collate(rows):
    tokens, labels = zip(*rows, strict=True)
    ids = pad_sequence(tokens, batch_first=True, padding_value=PAD)
    labels = pad_sequence(labels, batch_first=True, padding_value=-100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def is_right(model, kind):
    """One unpadded text at a time."""
    model, flags = copy.deepcopy(model).eval(), []
    for tokens, labels in texts(kind):
        answers = model(input_ids=tokens[None]).logits[0].argmax(-1)
        if "classifier" in kind:
            flags.append(bool(answers == labels))
        else:
            flags += [bool(answers[place - ("causal" in kind)] == labels[place]) for place in range(2, len(tokens))]
    return np.array(flags)


class Reshuffled:
    """Each reading has other batches, and so other padding."""

    def __init__(self, rows, as_tuples):
        self.rows, self.as_tuples, self.random = rows, as_tuples, np.random.default_rng(0)

    def __iter__(self):
        for chosen in np.array_split(self.random.permutation(len(self.rows)), 8):
            batch = collate([self.rows[row] for row in chosen])
            yield tuple(batch.values()) if self.as_tuples else batch


@pytest.mark.parametrize(
    "kind",
    [
        "classifier",
        "lora causal",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("lora classifier", "tagger", "causal")),
    ],
)
def test_accuracy_and_flips_in_every_form(kind):
    rows, before, after = list(texts(kind)), build(kind, 1), build(kind, 2)
    was, now = is_right(before, kind), is_right(after, kind)
    assert (was & ~now).any()
    forms = [collate(rows), tuple(collate(rows).values()), DataLoader(rows, 5, shuffle=True, collate_fn=collate)]
    fingerprints = set()
    for number, test_set in enumerate([*forms, Reshuffled(rows, False), Reshuffled(rows, True)]):
        model, folder = copy.deepcopy(before), Path(f"run{number}")
        watcher = mindgap.Watcher(model, [test_set, test_set], folder)
        watcher.end_task()
        model.load_state_dict(after.state_dict())
        watcher.step()
        watcher.end_task()
        counts = [(row.correct, row.total) for row in read_history(folder / "history.csv") if row.eval_task == 1]
        assert counts == [(was.sum(), len(was)), (now.sum(), len(now))]
        assert watcher.summary["metrics"]["negative_flips"] == pytest.approx(100 * (was & ~now).mean())
        assert (folder / "predictions.csv").exists() == ("classifier" in kind)
        fingerprints.add(watcher.summary["fingerprints"]["data"])
    assert (len(fingerprints), model.training) == (1, True)
    assert len(mindgap.report_tables(folder)["summary"]) == 1


def test_only_one_batch_of_scores_is_held():
    model, alive, most = build("causal", 0), [], []

    def note(module, inputs, logits):
        alive.append(weakref.ref(logits))
        most.append(sum(len(held) for reference in alive if (held := reference()) is not None))

    model.lm_head.register_forward_hook(note)
    tokens = torch.randint(2, VOCABULARY, (200, 64))
    mindgap.Watcher(model, [{"input_ids": tokens, "labels": tokens}] * 2, "run").end_task()
    assert (max(most), read_history(Path("run/history.csv"))[0].total) == (2048 // 64, 200 * 63)
