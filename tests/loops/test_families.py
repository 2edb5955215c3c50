"""One suite of checks, for each family of models in each loop. The quick tests take one setting of each family."""

from itertools import product

import pytest
import tiny
import torch

import mindgap

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]


def settings():
    for place, family in enumerate(tiny.FAMILIES):
        loops = ["plain", "lightning", "trainer", *["sft"] * (family in tiny.FOR_SFT)]
        own = list(product(loops, [False, True][: 1 + (family != "prompt tuning")], [False, True]))
        quick = {own[5 * place % len(own)], *[("sft", place == 1, True)] * (family in ("llama", "gpt2"))}
        for setting in own:
            yield pytest.param(family, *setting, marks=() if setting in quick else pytest.mark.slow)


def own_loss(model, batch):
    with torch.no_grad():
        return float(model.eval()(**batch).loss)


@pytest.mark.parametrize(("family", "loop", "lora", "bf16"), list(settings()))
def test_in_any_loop(family, loop, lora, bf16, monkeypatch):
    monkeypatch.setattr("mindgap.methods.averaging.WINDOWS_PER_TASK", 2)  # else four steps leave nothing to average
    old, new = tiny.rows(family, 0), tiny.rows(family, 1)
    deployed, alone, watched, stabilized = (tiny.build(family, lora) for _ in range(4))
    close = {"rel": 0.03 if bf16 else 1e-4}

    tiny.train(loop, alone, old, new, bf16, "alone")
    loss = tiny.train(loop, watched, old, new, bf16, "watched")[0].summary["measures"]["loss"]
    assert all(map(torch.equal, alone.state_dict().values(), watched.state_dict().values()))
    assert loss["before"] == pytest.approx([own_loss(deployed, old), own_loss(deployed, new)], **close)
    assert loss["final"] == pytest.approx([own_loss(alone, old), own_loss(alone, new)], **close)
    plain_gain = loss["before"][1] - loss["final"][1]

    watcher, served = tiny.train(loop, stabilized, old, new, bf16, "stabilized")
    loss, reloaded = watcher.summary["measures"]["loss"], tiny.build(family, lora)
    reloaded.load_state_dict(stabilized.state_dict())
    assert loss["final"] == pytest.approx([own_loss(reloaded, old), own_loss(reloaded, new)], **close)
    assert own_loss(served, old) == pytest.approx(own_loss(reloaded, old), **close)
    moved = [(a - b).abs().max() for a, b in zip(reloaded.parameters(), deployed.parameters(), strict=True)]
    assert (max(moved) > 1e-3, plain_gain != 0) == (True, True)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_replay_loss_is_the_models_own(family):
    model, memory = tiny.build(family).eval(), tiny.rows(family, 0)
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad]))
    stabilizer.start_task(memory, steps=10)
    assert stabilizer.replay_loss().item() == pytest.approx(own_loss(model, memory), rel=1e-4)
    assert bool(stabilizer.state_dict()["protector"]["survey"]["factors"]) == (family != "prompt tuning")
    assert stabilizer.state_dict()["recipe"] == ("classes" if family in ("bert", "tagger", "vit") else "language")


def test_a_loss_with_further_terms_still_shows_the_pairing():
    model, batch = tiny.build("mixtral"), tiny.rows("mixtral", 0)
    expected, model.router_aux_loss_coef = own_loss(model, batch), 1.0
    watcher = mindgap.Watcher(model, [batch], "run")
    watcher.end_task()
    assert watcher.summary["measures"]["loss"]["final"] == pytest.approx([expected]) != [own_loss(model, batch)]


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


@pytest.mark.parametrize("family", ["llama", "masked"])
def test_a_model_without_a_loss_is_paired_by_what_it_sees(family):
    model, batch = tiny.build(family), tiny.rows(family, 0)
    watcher = mindgap.Watcher(Wrapper(model), [batch], "run")
    watcher.end_task()
    assert watcher.summary["measures"]["loss"]["final"] == pytest.approx([own_loss(model, batch)])


def test_a_pairing_that_its_loss_does_not_bear_out_is_refused():
    class TwoAhead(Wrapper):
        def forward(self, input_ids, attention_mask, labels=None):
            logits = super().forward(input_ids, attention_mask)
            loss = None if labels is None else torch.nn.functional.cross_entropy(logits[:, :-2].mT, labels[:, 2:])
            return {"loss": loss, "logits": logits}

    with pytest.raises(mindgap.UserError, match=r"own loss.*predict="):
        mindgap.Watcher(TwoAhead(tiny.build("llama")), [tiny.rows("llama", 0)], "run").end_task()


@pytest.mark.parametrize("images", [(1, 1, 1, 1), (2, 0, 1, 1), (0, 0, 2, 2), (2, 1, 1, 1)])
def test_each_text_in_the_memory_keeps_its_own_images(images):
    model = tiny.build("llava").eval()
    ids = torch.stack(
        [torch.cat([torch.full((4 * count,), 23), torch.randint(6, 23, (12 - 4 * count,))]) for count in images]
    )
    memory = {
        "pixel_values": 5 * torch.randn(sum(images), 3, 8, 8),
        "input_ids": ids,
        "labels": ids.masked_fill(ids == 23, -100),
    }
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()))
    stabilizer.start_task([memory], steps=10)
    assert [stabilizer.replay_loss().item() for _ in range(3)] == pytest.approx([own_loss(model, memory)] * 3, rel=1e-5)
    assert stabilizer._memory.buckets[0].keep_whole == (images != (1, 1, 1, 1))


def test_a_model_that_reads_its_last_position_gets_each_row_as_it_was_given():
    class Last(Wrapper):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)[:, -1, :3]

    model, memory = Last(tiny.build("gpt2")).eval(), []
    for length in (4, 7):
        mask = (torch.arange(length) >= torch.tensor([[0], [2]])).long()
        memory.append(
            {"input_ids": torch.randint(6, 23, (2, length)) * mask, "attention_mask": mask, "labels": torch.arange(2)}
        )
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()), replay_size=4)
    stabilizer.start_task(memory, steps=10)
    losses = [
        torch.nn.functional.cross_entropy(model(b["input_ids"], b["attention_mask"]), b["labels"]) for b in memory
    ]
    assert stabilizer.replay_loss().item() == pytest.approx(sum(losses).item() / 2)
