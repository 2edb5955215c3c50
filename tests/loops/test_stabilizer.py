import copy
import io

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mindgap import Stabilizer, UserError
from mindgap.loops.dropout import DropoutSwitch

PLAIN = {"max_move": 0}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rows(count=24, shift=0.0):
    inputs = torch.randn(count, 6)
    return inputs + shift, inputs[:, :3].argmax(dim=1)


def network():
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3))
    model(rows()[0])
    return model


def step(model, optimizer, stabilizer, batch):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model.train()(batch[0]), batch[1]) + stabilizer.replay_loss()
        loss.backward()
        return loss

    optimizer.step(closure)


def same(one, other, atol=0.0):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.allclose(a, b, rtol=0, atol=atol) for a, b in pairs)


def started(model, memory, make=torch.optim.AdamW, lr=0.01, steps=16, **options):
    optimizer = make([p for p in model.parameters() if p.requires_grad], lr=lr)
    stabilizer = Stabilizer(model, optimizer, **options)
    stabilizer.start_task(memory, steps=steps)
    return model, optimizer, stabilizer


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adafactor", "LBFGS"])
def test_any_optimizers_update_is_multiplied_by_p_and_averaged(name):
    layer, memory, (x, y) = nn.Linear(6, 3), rows(shift=1), rows()
    before, twin = copy.deepcopy(layer), copy.deepcopy(layer)
    _, optimizer, stabilizer = started(layer, memory, getattr(torch.optim, name), **PLAIN)
    stabilizer.replay_loss()  # left out of the loss, so that both take the same gradient
    for model, own in ((layer, optimizer), (twin, type(optimizer)(twin.parameters(), lr=0.01))):
        own.step(lambda model=model: (model.zero_grad(), loss := F.cross_entropy(model(x), y), loss.backward())[1])
    gram = memory[0].T @ memory[0]
    change = 4 * (twin.weight - before.weight) @ torch.linalg.inv(torch.eye(6) + gram / gram.diagonal().mean())
    assert torch.allclose(layer.weight, before.weight + change, atol=1e-6)
    assert torch.equal(layer.bias, twin.bias)
    assert torch.allclose(stabilizer.served.weight, before.weight + change * 12 / 16, atol=1e-6)


@pytest.mark.parametrize(("classes", "weight"), [(3, 0.3), (2, 1.5)])
def test_the_replay_loss_by_hand(classes, weight):
    (x, _), y = rows(10), torch.arange(10) % classes
    layer, _, stabilizer = started(nn.Linear(6, 3), (x, y), distillation=0.3)
    deployed = layer(x).detach()
    nn.init.normal_(layer.weight)
    entropy = F.cross_entropy(layer(x), y)
    assert torch.allclose(
        stabilizer.replay_loss(), entropy + weight * (layer(x) - deployed).var(1, correction=0).mean()
    )


@pytest.mark.parametrize(("labels", "boosted"), [([0, 1] * 5, [1, 1, 8, 8]), ([0] * 8 + [1, 2], [1, 1, 1, 1])])
def test_new_classes_learn_faster_unless_the_memory_may_just_have_missed_them(labels, boosted):
    layer, memory, batch, changes = nn.Linear(6, 4), (rows(10)[0], torch.tensor(labels)), rows(), []
    for gain in (1, 8):
        loop = started(copy.deepcopy(layer), memory, new_class_gain=gain, **PLAIN)
        step(*loop, batch)
        changes.append(loop[0].weight - layer.weight)
    assert torch.allclose(changes[1], changes[0] * torch.tensor(boosted)[:, None], atol=1e-6)


def test_it_closes_the_gap_and_learns():
    def task(count, second):
        x = torch.randn(count, 8) + 1
        return F.pad(x, (8, 0) if second else (0, 8)) + 0.3 * torch.randn(count, 16), x[:, second : second + 4].argmax(
            1
        )

    def accuracy(model, x, y):
        return 100 * float((model.eval()(x).argmax(1) == y).float().mean())

    deployed = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    first = started(deployed, None, steps=100)
    for _ in range(100):
        step(*first, task(64, 0))
    memory, old, new, results = task(300, 0), task(1000, 0), task(1000, 1), []
    for options in ({}, {"frozen_statistics": False, "distillation": 0, "rank": 0, **PLAIN}):
        loop, curve = started(copy.deepcopy(deployed), memory, steps=80, **options), []
        for _ in range(80):
            step(*loop, task(32, 1))
            curve.append(accuracy(loop[0], *old))
        results.append((accuracy(deployed, *old) - min(curve), accuracy(loop[2].served, *new)))
    (drop, learned), (replay_drop, replay_learned) = results
    assert drop < replay_drop / 3
    assert learned > max(80, replay_learned - 3)


def test_statistics_are_frozen_while_there_is_a_memory():
    model, optimizer, stabilizer = loop = started(network(), rows())
    means = model[1].running_mean.clone()
    step(*loop, rows(shift=3))
    assert torch.equal(model[1].running_mean, means)
    stabilizer.start_task(None, steps=5)
    step(*loop, rows(shift=3))
    assert not torch.equal(model[1].running_mean, means)
    stabilizer.start_task(rows(), steps=5)
    stabilizer.remove()
    assert model[1].training
    served = copy.deepcopy(stabilizer.served)
    optimizer.step()
    assert same(served, stabilizer.served)


@pytest.mark.parametrize("lr", [1, 1000])
def test_too_high_a_rate_moves_the_memory_no_further_than_the_limit(lr):
    memory = rows(8)
    model, *_ = loop = started(network().eval(), memory, lr=lr, max_move=0.05)
    before = model(memory[0]).detach()
    step(*loop, rows(shift=1))
    moved = (model(memory[0]) - before).var(1, correction=0).mean() / before.var(1, correction=0).mean().clamp(min=1)
    assert moved.sqrt().item() == pytest.approx(0.05, rel=0.25)


def test_the_users_schedule_sets_the_rate():
    loop, before = started(network(), rows()), None
    schedule = torch.optim.lr_scheduler.LambdaLR(loop[1], lambda done: done % 2)
    for done in range(4):
        before = copy.deepcopy(loop[0])
        step(*loop, rows())
        schedule.step()
        assert same(before, loop[0]) == (done % 2 == 0)


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_under_a_scaler_gives_the_plain_step_and_an_overflow_none(fused):
    model, memory, (x, y) = network(), rows(16), rows()
    plain = started(copy.deepcopy(model), memory, torch.optim.SGD, 0.1)
    step(*plain, (x, y))
    _, optimizer, stabilizer = started(model, memory, lambda p, lr: torch.optim.SGD(p, lr, fused=fused), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        for half in zip(x.chunk(2), y.chunk(2), strict=True):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(half[0]), half[1]) + stabilizer.replay_loss()
            scaler.scale(factor * loss / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    assert same(model, plain[0], atol=1e-3)
    assert same(stabilizer.served, plain[2].served, atol=1e-3)


@pytest.mark.parametrize("wrapper", ["compile", "accelerate"])
def test_wrappers_change_nothing(wrapper):
    inner, memory, batch = network(), rows(), rows()
    plain, optimizer = started(copy.deepcopy(inner), memory), torch.optim.AdamW(inner.parameters(), lr=0.01)
    if wrapper == "compile":
        model = torch.compile(inner, backend="eager")
        with torch.no_grad():
            model.eval()(batch[0])
    else:
        model, optimizer = accelerate.Accelerator(cpu=True).prepare(inner, optimizer)
    stabilizer = Stabilizer(model, optimizer)
    stabilizer.start_task(memory, steps=16)
    for _ in range(3):
        step(model, optimizer, stabilizer, batch)
        step(*plain, batch)
    assert same(stabilizer.served, plain[2].served)


def test_it_goes_on_exactly_from_its_state():
    loop, batch, file = started(network(), rows(), lr=0.1), rows(), io.BytesIO()
    for _ in range(5):
        step(*loop, batch)
    torch.save([part.state_dict() for part in loop], file)
    model = network()
    again = model, (optimizer := torch.optim.AdamW(model.parameters())), Stabilizer(model, optimizer)
    for part, state in zip(again, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    for _ in range(5):
        step(*loop, batch)
        step(*again, batch)
    assert same(loop[0], model)
    assert same(loop[2].served, again[2].served)


def test_served_follows_a_new_head_and_loaded_weights_but_keeps_its_average_otherwise():
    model, optimizer, stabilizer = loop = started(network(), rows())
    served = stabilizer.served
    step(*loop, rows())
    stabilizer.start_task(rows(), steps=16)
    assert not same(served, model)
    model.load_state_dict(network().state_dict())
    stabilizer.start_task(rows(), steps=16)
    assert same(served, model)
    model[3] = nn.Linear(12, 5)
    optimizer.add_param_group({"params": model[3].parameters()})
    stabilizer.start_task(rows(), steps=16)
    step(*loop, rows())
    assert served(rows()[0]).shape == (24, 5)


def test_the_global_random_stream_is_left_alone():
    model, loader = network(), DataLoader(TensorDataset(*rows()), batch_size=8, shuffle=True)
    state = torch.get_rng_state()
    started(model, loader)[2].replay_loss()
    assert torch.equal(state, torch.get_rng_state())


def test_the_preconditioner_holds_width_times_rank_numbers():
    stabilizer = started(nn.Linear(20_000, 3), (torch.randn(40, 20_000), rows(40)[1]), rank=4)[2]
    assert [own.numel() for own in stabilizer.state_dict()["protector"]["survey"]["factors"].values()] == [20_000 * 4]


def text(length, per_token):
    mask = (torch.arange(length) < torch.tensor([[length], [length - 1], [2]])).long()
    ids = torch.randint(1, 40, (3, length)) * mask
    labels = ids.masked_fill(mask == 0, -100) if per_token else torch.arange(3)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels})


@pytest.mark.parametrize("kind", ["bert with lora", "gpt2"])
def test_transformers_on_batches_of_unequal_length(kind):
    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    else:
        config = transformers.BertConfig(**sizes, intermediate_size=8, num_labels=3, initializer_range=0.5)
        model = peft.get_peft_model(
            transformers.BertForSequenceClassification(config), peft.LoraConfig(r=2, task_type="SEQ_CLS")
        )
    memory = [text(length, kind == "gpt2") for length in (4, 7)]
    _, optimizer, stabilizer = started(model.eval(), memory, replay_size=6)
    weights = torch.tensor([6.0, 12.0] if kind == "gpt2" else [1.0, 1.0])  # the labels that each batch scores
    own = torch.stack([model(**batch).loss for batch in memory]) @ weights / weights.sum()
    assert torch.allclose(stabilizer.replay_loss(), own, atol=1e-5)
    for _ in range(8):
        optimizer.zero_grad()
        stabilizer.replay_loss().backward()
        optimizer.step()
    assert sum(stabilizer.served(**batch).loss for batch in memory) / 2 < own
    assert len(stabilizer.state_dict()["protector"]["survey"]["factors"]) == (4 if kind == "gpt2" else 5)
    pairs = zip(model.parameters(), stabilizer.served.parameters(), strict=True)
    assert all((live is served) != live.requires_grad for live, served in pairs)


def test_a_second_stabilizer_replaces_the_first():
    model, memory, batch = network(), rows(), rows()
    alone, (_, optimizer, _) = started(copy.deepcopy(model), memory), started(model, memory)
    second = Stabilizer(model, optimizer)
    second.start_task(memory, steps=16)
    step(model, optimizer, second, batch)
    step(*alone, batch)
    assert same(model, alone[0])


def test_training_with_another_optimizer_is_refused():
    model, _, stabilizer = started(network(), rows())
    other = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(UserError, match="make a new Stabilizer"):
        [step(model, other, stabilizer, rows()) for _ in range(8)]


def test_bad_input_is_named():
    model, optimizer, stabilizer = started(network(), None)
    for words, attempt in {
        "steps=0": lambda: stabilizer.start_task(rows(), steps=0),
        "no labels": lambda: stabilizer.start_task(rows()[0], steps=5),
        "nothing would be protected": lambda: stabilizer.start_task([], steps=5),
        "No task has begun": lambda: Stabilizer(
            layer := nn.Linear(6, 3), torch.optim.SGD(layer.parameters())
        ).replay_loss(),
        "loss=F.mse_loss": lambda: stabilizer.start_task((rows()[0], torch.rand(24, 3)), steps=5),
        "label 7": lambda: stabilizer.start_task((rows()[0], torch.full((24,), 7)), steps=5),
        "rank=-1": lambda: Stabilizer(model, optimizer, rank=-1),
        "none of this model's": lambda: Stabilizer(network(), optimizer),
        "other trainable weights": lambda: started(nn.Linear(6, 3), None)[2].load_state_dict(stabilizer.state_dict()),
    }.items():
        with pytest.raises(UserError, match=words):
            attempt()
    with pytest.raises(TypeError, match="rnak"):
        Stabilizer(model, optimizer, rnak=3)


def test_replay_turns_off_dropout_that_is_added_or_raised_later():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0))
    switch = DropoutSwitch(model)
    inputs = torch.ones(50, 4)
    expected = model(inputs).sum()
    model[1].p = 0.5
    assert switch.loss_without_dropout(lambda: model(inputs).sum()) == expected
    model.append(nn.Sequential(nn.Dropout(0.5), nn.AlphaDropout(0.5)))
    assert switch.loss_without_dropout(lambda: model(inputs).sum()) == expected
    assert model(inputs).sum() != expected


def test_a_served_model_that_shares_its_weights_follows_a_new_layer_and_a_new_buffer():
    model = nn.Sequential(nn.Linear(4, 3))
    model.register_buffer("count", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stabilizer = Stabilizer(model, optimizer, average=False)
    stabilizer.start_task(None, steps=5)
    served = stabilizer.served
    model.count = torch.ones(())
    optimizer.step()
    assert served.count == 1
    model.append(nn.Linear(3, 2))
    optimizer.step()
    assert torch.equal(served[1].weight, model[1].weight)
