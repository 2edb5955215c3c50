"""Language models: their measures, their own text as a memory, and trl's SFTTrainer."""

import copy
import json
import math
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
from torchmetrics.text import Perplexity

import mindgap
from mindgap.cli.main import run_command
from mindgap.methods.protect.outputs import StoredDistribution
from mindgap.store.folder import RunFolder

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]
OLD, NEW = tiny.rows("llama", 0, 32), tiny.rows("llama", 1, 32)


def fit(model, batch, steps, stabilizer=None, watcher=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.02)
    for _ in range(steps):
        (model.train()(**batch).loss + (stabilizer.replay_loss() if stabilizer else 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if watcher:
            watcher.step()
    return model.eval()


def kl(one, other, batch):
    then, now = (model(batch["input_ids"]).logits[:, :-1].log_softmax(-1) for model in (one, other))
    return F.kl_div(now, then, log_target=True, reduction="none").sum(-1).mean().item()


@pytest.mark.parametrize("served", [False, True])
def test_loss_perplexity_and_kl(served):
    model, deployed = tiny.build("llama"), tiny.build("llama")
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()))
    watcher = mindgap.Watcher(
        stabilizer.served if served else model, {"old": OLD, "new": NEW}, "run", metrics={"theirs": Perplexity()}
    )
    watcher.end_task()
    fit(model, NEW, 3, watcher=watcher)
    watcher.end_task()
    measures, losses = watcher.summary["measures"], [model(**batch).loss.item() for batch in (OLD, NEW)]
    assert measures["kl"]["final"] == pytest.approx([kl(deployed, model, OLD), kl(deployed, model, NEW)], rel=1e-4)
    assert measures["kl"]["final_drop"] == measures["kl"]["final"][0]
    assert measures["loss"]["final_drop"] == pytest.approx(losses[0] - deployed(**OLD).loss.item(), abs=1e-5)
    assert measures["perplexity"]["final"] == pytest.approx(list(map(math.exp, losses)), rel=1e-5)
    assert measures["theirs"]["final"] == pytest.approx(measures["perplexity"]["final"], rel=1e-5)
    rows = RunFolder(Path("run")).measures()
    assert {(row.step, row.eval_task) for row in rows if row.name == "kl"} == {
        (0, 1),
        *((s, t) for s in (1, 2, 3) for t in (1, 2)),
    }
    assert watcher.latest["old/loss"] == pytest.approx(losses[0])


def test_the_kl_from_the_likeliest_tokens_is_a_close_lower_bound():
    torch.manual_seed(0)
    then = 4 * torch.randn(8, 1000)
    now = then + 0.5 * torch.randn(8, 1000)
    exact = F.kl_div(now.log_softmax(1), then.log_softmax(1), log_target=True, reduction="batchmean")
    assert 0.98 * exact < StoredDistribution.from_scores(then).distance(now) <= exact


def test_samples_follow_the_models_distribution_whatever_its_generation_config():
    model = tiny.build("llama")
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    state = torch.get_rng_state()
    memory = mindgap.sample_memory(model, tiny.tokenizer(), rows=2000, length=1, prompts=["a b"])
    assert (torch.equal(state, torch.get_rng_state()), model.training) == (True, True)
    labels = torch.cat([batch["labels"] for batch in memory])
    assert (labels[:, :2] == -100).all()
    expected = model(torch.tensor([[6, 7]])).logits[0, -1].softmax(0)
    assert (torch.bincount(labels[:, 2], minlength=24) / 2000 - expected).abs().max() < 0.03


def test_a_chat_models_rows_are_in_its_template():
    model, tokenizer = tiny.build("llama"), tiny.tokenizer(chat=True)
    (batch,) = mindgap.sample_memory(model, tokenizer, rows=2, length=4, prompts=["a", "b c"])
    assert [
        tokenizer.decode(row[labels == -100][:5])
        for row, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ][1] == "<user> b c </s> <bot>"
    starts = [
        row[0].item()
        for batch in mindgap.sample_memory(model, tokenizer, rows=8, length=5)
        for row in batch["input_ids"]
    ]
    assert starts[:4] == [tiny.WORDS.index("<user>")] * 4


def test_an_encoder_decoder_samples_from_prompts():
    model = tiny.build("t5")
    with pytest.raises(mindgap.UserError, match="prompts"):
        mindgap.sample_memory(model, tiny.tokenizer())
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()))
    stabilizer.start_task(mindgap.sample_memory(model, tiny.tokenizer(), 4, 5, ["a b", "c"]), steps=5)
    assert stabilizer.replay_loss().item() == pytest.approx(0, abs=1e-5)  # KL alone, and without dropout


def test_its_own_text_keeps_what_it_knew():
    def with_context(batch):  # a first token says which way a row counts, so one model can know both
        ids = F.pad(batch["input_ids"], (1, 0), value=4 if batch is OLD else 5)
        return {"input_ids": ids, "labels": ids}

    old, new, results = with_context(OLD), with_context(NEW), []
    for protects in (False, True):
        model = fit(tiny.build("llama"), old, 60)
        before, optimizer, stabilizer = model(**old).loss, torch.optim.AdamW(model.parameters(), 0.02), None
        if protects:
            stabilizer = mindgap.Stabilizer(model, optimizer, replay_size=16)
            stabilizer.start_task(mindgap.sample_memory(model, tiny.tokenizer(), 64, 6, ["<user>"]), steps=60)
        start = model(**new).loss
        fit(model, new, 60, stabilizer, optimizer=optimizer)
        results.append((model(**old).loss - before, start - model(**new).loss))
    (plain_rise, plain_gain), (rise, gain) = results
    assert (rise < 0.15 * plain_rise, gain > 0.85 * plain_gain) == (True, True)


def test_no_pass_over_the_memory_takes_more_long_rows_than_one():
    model, seen = tiny.build("llama"), []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(len(logits)))
    tokens, optimizer = torch.randint(6, 23, (8, 600)), torch.optim.SGD(model.parameters())
    stabilizer = mindgap.Stabilizer(model, optimizer, replay_size=1, max_move=0.05)
    stabilizer.start_task({"input_ids": tokens, "labels": tokens}, steps=5)
    stabilizer.replay_loss().backward()
    optimizer.step()
    assert max(seen) == 1


CHATS = [[{"role": "user", "content": f"{a} b"}, {"role": "assistant", "content": f"c d {a}"}] for a in "efgh"]
FORMS = {
    "text": [{"text": f"{a} b c d"} for a in "efgh"],
    "messages": [{"messages": chat} for chat in CHATS],
    "completion": [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS],
    "mask": [{"input_ids": [6 + n, 7, 8, 9], "completion_mask": [0, 0, 1, 1]} for n in range(4)],
}


@pytest.mark.parametrize("form", [*FORMS, "packed"])
def test_sft_rows_are_prepared_as_the_trainers_own(form):
    rows, more = (
        FORMS.get(form, FORMS["text"]),
        {"mask": {"completion_only_loss": True}, "packed": {"packing": True, "eval_packing": False}},
    )
    watch = mindgap.TrainerWatcher([rows, rows], "run", switches=[0], memory=[rows], dense=0)
    given = {"processing_class": tiny.tokenizer(chat=True)}
    trainer = tiny.trainer(
        tiny.build("llama"), rows, watch, kind=tiny.SFTTrainer, given=given, max_steps=2, **more.get(form, {})
    )
    trainer.train()
    expected = trainer.evaluate(tiny.datasets.Dataset.from_list(rows))["eval_loss"]
    assert watch.watcher.summary["measures"]["loss"]["final"] == pytest.approx([expected] * 2, rel=1e-5)
    assert {row.total for row in RunFolder(Path("run")).history()} == {
        {"messages": 32, "completion": 16, "mask": 8}.get(form, 16)
    }


def test_a_chat_model_that_stops_answering_does_not_pass(capsys):
    rows = [{"prompt": chat[:1], "completion": [{"role": "assistant", "content": "q q q"}]} for chat in CHATS]
    watch = mindgap.TrainerWatcher([OLD, rows], "run", switches=[0], prompts=["<b> a"], dense=0)
    given = {"processing_class": tiny.tokenizer(chat=True)}
    tiny.trainer(
        tiny.build("llama"), rows, watch, kind=tiny.SFTTrainer, given=given, max_steps=30, learning_rate=0.1
    ).train()
    first, *plain = watch.watcher.summary["prompts"]
    assert (first["prompt"], set(first["after"].split()), len(plain)) == ("<b> a", {"q"}, 5)
    assert run_command(["check", "run"]) == 1
    assert "The limit is 0.1 (--max-measure-drop loss)" in json.loads(Path("run/check.json").read_text())["headline"]
    lenient = ["--max-measure-drop", "loss=off", "--max-drop", "off", "--max-total-drop", "off", "--max-flips", "100"]
    assert run_command(["check", "run", *lenient]) == 3
    result = json.loads(Path("run/check.json").read_text())
    assert "everyday questions" in result["headline"]
    assert result["limits"]["max_flips"]["value"] == pytest.approx(watch.watcher.summary["metrics"]["negative_flips"])
    assert "&lt;b&gt; a" in Path("run/check.html").read_text()


def test_memory_self_needs_a_tokenizer():
    watch = mindgap.TrainerWatcher([OLD, NEW], "run", switches=[0], memory="self")
    with pytest.raises(mindgap.UserError, match="tokenizer"):
        tiny.trainer(tiny.build("llama"), tiny.as_rows(NEW), watch).train()


def test_sampled_and_real_rows_make_one_memory():
    model, tokenizer = tiny.build("llama"), tiny.tokenizer()
    memory = [*mindgap.sample_memory(model, tokenizer, rows=4, length=5), "a b c", "d e f g", "h i"]
    watch = mindgap.TrainerWatcher([["a b"], ["c d"]], "run", switches=[0], memory=[memory])
    tiny.trainer(model, tiny.as_rows(NEW), watch, kind=tiny.SFTTrainer).train()
    assert {bucket.is_generated: len(bucket) for bucket in watch._stabilizer._memory.buckets} == {True: 4, False: 3}
    with pytest.raises(mindgap.UserError, match="single text"):
        mindgap.TrainerWatcher({"general": "a b c", "new": ["c d"]}, "run")


def test_the_new_rows_alone_cannot_pass_a_model():
    watcher = mindgap.Watcher(model := tiny.build("llama"), [NEW, NEW], "run")
    watcher.end_task()
    fit(model, NEW, 10, watcher=watcher)
    watcher.end_task()
    check = ["check", "run", "--max-flips", "off"]
    assert [run_command([*check, *flags]) for flags in ([], ["--max-measure-drop=kl=0.1"])] == [3, 1]


@pytest.mark.parametrize(
    ("changed", "cause"), [({"test_sets": [NEW, NEW]}, "Test set 1 has other examples"), ({"prompts": None}, "prompts")]
)
def test_a_state_of_other_rows_or_prompts_is_refused(changed, cause):
    arguments = {"test_sets": [OLD, NEW], "folder": "run", "prompts": ["a b"], "tokenizer": tiny.tokenizer()}
    watcher = mindgap.Watcher(tiny.build("llama"), **arguments)
    watcher.end_task()
    halves = [{key: rows[at : at + 16] for key, rows in OLD.items()} for at in (16, 0)]
    mindgap.Watcher(watcher.model, **arguments | {"test_sets": [halves, NEW]}).load_state_dict(watcher.state_dict())
    with pytest.raises(mindgap.UserError, match=cause):
        mindgap.Watcher(watcher.model, **arguments | changed).load_state_dict(watcher.state_dict())


@pytest.mark.parametrize(
    ("lora", "asked", "is_damped"), [(False, {}, True), (True, {}, False), (True, {"rank": 4}, True)]
)
def test_adapters_are_not_damped_unless_asked(lora, asked, is_damped):
    model = tiny.build("llama", lora)
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()), **asked)
    stabilizer.start_task(OLD, steps=5)
    assert bool(stabilizer.state_dict()["protector"]["survey"]["factors"]) == is_damped


def test_a_copy_that_still_runs_its_original_is_refused():
    tiny.trainer(original := tiny.build("llama"), tiny.as_rows(NEW), kind=tiny.SFTTrainer).train()
    model = copy.deepcopy(original)
    with pytest.raises(mindgap.UserError, match="another one's weights"):
        mindgap.Watcher(model, [OLD, NEW], "run").end_task()
    with pytest.raises(mindgap.UserError, match="another one's weights"):
        mindgap.Stabilizer(model, torch.optim.SGD(model.parameters())).start_task(OLD, steps=1)
