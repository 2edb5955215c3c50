"""Users' scripts under DDP and FSDP2. Run by one process or as each of two, which meet on loopback."""

import json
import os
from pathlib import Path

import tiny
import torch
import torch.nn.functional as F
import torchmetrics
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import mindgap
from mindgap.models.shards import gather_full_tensor

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def share(batch):
    return {key: value[RANK::COUNT] for key, value in batch.items()}


def built(family):
    model = tiny.build(family)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def results(watcher, model, **more):
    weights = torch.cat([gather_full_tensor(own).flatten() for own in model.parameters()])
    measures = {name: [*own["final"], own["worst_drop"]] for name, own in watcher.summary["measures"].items()}
    return measures | {
        "accuracy": watcher.summary["metrics"]["final_acc_per_task"],
        "weights": weights.tolist(),
        **more,
    }


def plain_loop(family, wrapper, folder):
    """It is stopped and resumed half-way."""
    old, new, state, scored = tiny.rows(family, 0, 7), tiny.rows(family, 1), None, []
    for steps in (range(3), range(3, 6)):
        model = trained = built(family)
        if state:
            model.load_state_dict(state[0])
        if COUNT > 1 and wrapper == "ddp":
            trained = nn.parallel.DistributedDataParallel(model)
        elif COUNT > 1:
            blocks = model.transformer.h if family == "gpt2" else model.bert.encoder.layer
            for module in (*blocks, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (COUNT,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        stabilizer = mindgap.Stabilizer(trained, optimizer, average=True, max_move=0.05)
        metrics = {"hits": torchmetrics.Accuracy("multiclass", num_classes=24 if family == "gpt2" else 3)}
        watcher = mindgap.Watcher(trained, [old, new], folder, served=stabilizer.served, metrics=metrics)
        if state:
            stabilizer.load_state_dict(state[1])
            watcher.load_state_dict(state[2])
        else:
            watcher.end_task()
            stabilizer.start_task(old, steps=24)
        for _ in steps:
            (trained(**share(new)).loss + stabilizer.replay_loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
            hook = model.register_forward_pre_hook(
                lambda _, __, inputs: scored.append(len(inputs["input_ids"])), with_kwargs=True
            )
            scored.clear()
            watcher.step()
            hook.remove()
        state = (
            {n: gather_full_tensor(own).clone() for n, own in model.state_dict().items()},
            stabilizer.state_dict(),
            watcher.state_dict(),
        )
    watcher.end_task()
    served = F.softmax(stabilizer.served(input_ids=old["input_ids"]).logits, -1).flatten().tolist()
    return results(watcher, model, served=served, scored=sum(scored))


def under_trainer(family, folder):
    model, old, new = built(family), tiny.rows(family, 0), tiny.rows(family, 1)
    watch = mindgap.TrainerWatcher(
        [tiny.as_rows(old), new], folder, switches=[0], memory=[old], stabilizer={"max_move": 0}
    )
    # Clipping takes out the factor by which the Trainer itself scales BERT's loss with the number of processes.
    options = {"optim": "sgd", "max_grad_norm": 0.1, "per_device_train_batch_size": 8 // COUNT}
    tiny.trainer(model, tiny.as_rows(new), watch, **options, ddp_backend="gloo" if COUNT > 1 else None).train()
    return results(watch.watcher, model)


def under_lightning(folder):
    model, old, new = built("gpt2"), tiny.rows("gpt2", 0), tiny.rows("gpt2", 1)
    watch = mindgap.WatcherCallback([old, new], folder, switches=[0], memory="self", tokenizer=tiny.tokenizer())
    module = tiny.Wrapped(model)
    module.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.05)
    options = {"devices": COUNT, "strategy": "ddp" if COUNT > 1 else "auto", "use_distributed_sampler": False}
    tiny.lightning.Trainer(max_steps=3, accelerator="cpu", callbacks=[watch], **options, **tiny.QUIET).fit(
        module, DataLoader([share(new)], batch_size=None)
    )
    return results(watch.watcher, model)


def searched(folder):
    """The search samples a dip of one step, with batches of another size in each process."""
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.zeros(2)})
    test_set = torch.arange(500.0)[:, None] + 0.5, torch.ones(500, dtype=torch.long)
    watcher = mindgap.Watcher(model, [test_set, test_set], folder)
    watcher.end_task()
    for step in range(1, 31):
        model.bias.data[0] = 100 if step == 23 else 50 - step / 100
        watcher.step(examples=64 - 60 * RANK)
    watcher.end_task()
    assert watcher.summary["search"]["steps"] == [23]
    return results(watcher, model, share=watcher.summary["search"]["share"])


class TwoHeads(tiny.lightning.LightningModule):
    """A batch uses only its task's head, so the old head gets a gradient from replay alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))
        self.heads = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])

    def forward(self, inputs, labels=None):
        logits = self.heads[int(inputs.mean() > 1)](self.body(inputs))
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def realistic(loop, family, folder):
    """With dropout, accumulation, activation checkpointing and another random stream in each process."""
    if family == "two heads":
        model = TwoHeads()
        old, new = ({"inputs": torch.randn(8, 4) + shift, "labels": torch.arange(8) % 3} for shift in (-2, 4))
    else:
        model, old, new = tiny.build(family).train(), tiny.rows(family, 0), tiny.rows(family, 1)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    has_unused_weights = family == "two heads"
    torch.manual_seed(RANK)
    if loop == "trainer":
        watch = mindgap.TrainerWatcher([old, new], folder, switches=[0], memory=[old])
        options = {"seed": RANK, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        options |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": has_unused_weights, "max_steps": 3}
        tiny.trainer(model, tiny.as_rows(new), watch, **options).train()
    elif loop == "lightning":
        watch = mindgap.WatcherCallback([old, new], folder, switches=[0], memory=[old])
        strategy = "ddp_find_unused_parameters_true" if has_unused_weights else "ddp"
        options = {"devices": COUNT, "strategy": strategy, "accumulate_grad_batches": 2, "max_steps": 3}
        tiny.lightning.Trainer(
            accelerator="cpu", callbacks=[watch], use_distributed_sampler=False, **options, **tiny.QUIET
        ).fit(model if has_unused_weights else tiny.Wrapped(model), DataLoader([share(new)] * 6, batch_size=None))
    else:
        trained, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
        stabilizer = mindgap.Stabilizer(trained, optimizer)
        stabilizer.start_task(old, steps=3)
        for _ in range(3):
            with trained.no_sync():
                (trained(**share(new)).loss + stabilizer.replay_loss()).backward()
            (trained(**share(new)).loss + stabilizer.replay_loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([weight.flatten() for weight in model.parameters()]).tolist()


def drifting(tool):
    """Nothing averages the gradients."""
    model, old, new = built("bert"), tiny.rows("bert", 0), tiny.rows("bert", 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    loss = model(**share(new)).loss
    try:
        if tool == "Stabilizer":
            mindgap.Stabilizer(model, optimizer).start_task(None, steps=1)
        loss.backward()
        optimizer.step()
        if tool == "Watcher":
            mindgap.Watcher(model, [old], "drifting").step()
    except mindgap.UserError as error:
        return str(error)


def other_rows():
    try:
        mindgap.Watcher(built("bert"), [share(tiny.rows("bert", 0))], "other").end_task()
    except mindgap.UserError as error:
        return str(error)


def main():
    if COUNT > 1:
        distributed.init_process_group("gloo")
    found = {
        f"{family} {wrapper}": plain_loop(family, wrapper, f"{COUNT}/{family}-{wrapper}")
        for family in ("gpt2", "bert")
        for wrapper in ("ddp", "fsdp")
    }
    found |= {f"{family} trainer": under_trainer(family, f"{COUNT}/{family}") for family in ("gpt2", "bert")}
    found |= {"lightning": under_lightning(f"{COUNT}/lightning"), "other rows": other_rows()}
    found["search"] = searched(f"{COUNT}/search")
    if COUNT > 1:
        cases = [(loop, family) for loop in ("plain", "trainer", "lightning") for family in ("gpt2", "bert")]
        cases += [("trainer", "two heads"), ("lightning", "two heads")]
        found["realistic"] = {f"{case}": realistic(*case, f"realistic/{case}") for case in cases}
        found["drifting"] = [drifting("Watcher"), drifting("Stabilizer")]
    Path(f"{RANK}-of-{COUNT}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
