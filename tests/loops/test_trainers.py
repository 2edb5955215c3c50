"""What both callbacks owe their trainers: resuming, saving, logging, stopping, and evaluating as they do."""

from pathlib import Path

import lightning
import pandas as pd
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import mindgap

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]
LOOPS = ["trainer", "lightning"]


def loss_of(model, batch):
    return model.eval()(**batch).loss.item()


def run(loop, family, folder, resume=None, **options):
    """Eight updates, with a checkpoint after each two."""
    model, tasks = tiny.build(family), [tiny.rows(family, task) for task in (0, 1, 0)]
    options = {
        "switches": [0, 3],
        "dense": 2,
        "every": 3,
        "memory": tasks[:2],
        "stabilizer": {"average": True},
    } | options
    if loop == "trainer":
        watch = mindgap.TrainerWatcher(tasks, f"{folder}/run", **options)
        saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 2}
        tiny.trainer(model, tiny.as_rows(tasks[1]), watch, max_steps=8, **saving).train(
            resume and f"whole/checkpoint-{resume}"
        )
    else:
        watch = mindgap.WatcherCallback(tasks, f"{folder}/run", **options)
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        trainer = lightning.Trainer(
            max_steps=8, callbacks=[saving, watch], **tiny.QUIET | {"enable_checkpointing": True}
        )
        trainer.fit(
            tiny.Wrapped(model),
            DataLoader([tasks[1]] * 8, batch_size=None),
            ckpt_path=resume and f"whole/step={resume}.ckpt",
        )
    return model, watch


@pytest.mark.parametrize("family", ["llama", "classifier"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_has_the_history_of_an_unbroken_one(loop, family, monkeypatch):
    monkeypatch.setattr("mindgap.methods.averaging.WINDOWS_PER_TASK", 2)
    if family == "classifier":  # Lightning does not resume dropout's random stream, nor the Trainer ViT's weights
        family = "bert" if loop == "trainer" else "vit"
    model, watch = run(loop, family, "whole")
    for step in (2, 4):
        again, resumed = run(loop, family, f"from{step}", step)
        assert all(map(torch.equal, model.state_dict().values(), again.state_dict().values()))
        assert resumed.watcher.summary | {"seconds": 0} == watch.watcher.summary | {"seconds": 0}
        files = [path.name for path in Path("whole/run").glob("*.csv")]
        assert [Path(f"from{step}/run", name).read_text() for name in files] == [
            Path("whole/run", name).read_text() for name in files
        ]
    saved = tiny.build(family)
    if loop == "trainer":
        saved = type(saved).from_pretrained("whole/checkpoint-8")
    else:
        tiny.Wrapped(saved).load_state_dict(torch.load("whole/step=8.ckpt")["state_dict"])
    assert watch.watcher.summary["measures"]["loss"]["final"][0] == pytest.approx(loss_of(saved, tiny.rows(family, 0)))


def test_a_resume_that_misses_weights_is_refused(monkeypatch):
    run("trainer", "bert", "whole")
    monkeypatch.setattr(tiny.Trainer, "_load_from_checkpoint", lambda *_: None)  # as where a layer was renamed
    with pytest.raises(mindgap.UserError, match="not loaded all the weights"):
        run("trainer", "bert", "again", 2)


def test_a_fit_that_stops_ahead_of_its_switch_is_not_complete():
    model, tasks = tiny.Wrapped(tiny.build("vit")), [tiny.rows("vit", task) for task in (0, 1)]
    data, callbacks = (
        DataLoader([tasks[1]] * 8, batch_size=None),
        [mindgap.WatcherCallback(tasks, "run", switches=[4]) for _ in range(3)],
    )
    for callback, steps, checkpoint in zip(callbacks, (2, 6, 8), (None, "2.ckpt", "6.ckpt"), strict=True):
        trainer = lightning.Trainer(max_steps=steps, callbacks=[callback], **tiny.QUIET)
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{steps}.ckpt")
    assert [own.watcher.summary and own.watcher.summary["steps"] for own in callbacks] == [None, [4, 2], [4, 4]]
    (trainer := lightning.Trainer(max_steps=2, **tiny.QUIET)).fit(model, data)
    trainer.save_checkpoint("unwatched.ckpt")
    with pytest.raises(mindgap.UserError, match="saved without the callback"):
        lightning.Trainer(max_steps=8, callbacks=[mindgap.WatcherCallback(tasks, "run")], **tiny.QUIET).fit(
            model, data, ckpt_path="unwatched.ckpt"
        )


@pytest.mark.parametrize("memory", [False, True])
def test_the_best_model_that_a_trainer_loads_is_the_one_that_is_judged(memory):
    old, new = tiny.rows("vit", 0), tiny.rows("vit", 1)
    watch = mindgap.TrainerWatcher([old, new], "run", switches=[0], memory=[old] if memory else None)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best |= {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 4, "eval_steps": 4, "max_steps": 16}
    trainer = tiny.trainer(
        tiny.build("vit"), tiny.as_rows(new), watch, given={"eval_dataset": tiny.as_rows(new)}, **best
    )
    trainer.train()
    trainer.save_model("saved")
    saved = type(trainer.model).from_pretrained("saved")
    assert trainer.state.best_global_step == 4
    assert watch.watcher.summary["measures"]["loss"]["final"] == pytest.approx(
        [loss_of(saved, old), loss_of(saved, new)]
    )
    assert loss_of(watch.served, new) == pytest.approx(loss_of(saved, new))


@pytest.mark.parametrize("loop", LOOPS)
def test_figures_reach_the_trainers_logs_and_a_limit_stops_it(loop):
    model, tasks = tiny.build("llama"), {"old": tiny.rows("llama", 0), "new": tiny.rows("llama", 1)}
    kind = mindgap.TrainerWatcher if loop == "trainer" else mindgap.WatcherCallback
    watch = kind(tasks, "run", switches=[0], max_drop={"kl": 0.3})
    if loop == "trainer":
        (trainer := tiny.trainer(model, tiny.as_rows(tasks["new"]), watch, max_steps=50, logging_steps=1)).train()
        logged = pd.DataFrame(trainer.state.log_history)
        assert logged["loss"].count() == trainer.state.global_step
    else:
        trainer = lightning.Trainer(max_steps=50, callbacks=[watch], **tiny.QUIET | {"logger": CSVLogger("logs")})
        trainer.fit(tiny.Wrapped(model), DataLoader([tasks["new"]], batch_size=None))
        logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    drops = logged.groupby("step")["mindgap/drop/kl"].last().dropna().tolist()
    assert drops[-2] <= 0.3 < drops[-1]
    assert watch.watcher.summary["steps"] == [0, len(drops)]
    assert logged["mindgap/old/loss"].dropna().iloc[-1] == pytest.approx(loss_of(model, tasks["old"]))


class OwnLoss(tiny.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@pytest.mark.parametrize(("accumulation", "gpus"), [(1, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", tiny.Trainer), ("llama", OwnLoss), ("llama", tiny.SFTTrainer), ("masked", tiny.Trainer)],
)
def test_new_and_replayed_rows_weigh_the_same(family, kind, accumulation, gpus):
    old, new, model, twin = tiny.rows(family, 0), tiny.rows(family, 1), tiny.build(family), tiny.build(family)
    for module in model.modules():
        module.p = 0.0  # dropout
    watch = mindgap.TrainerWatcher(
        [old, new], "run", switches=[0], memory=[old], stabilizer={"rank": 0, "replay_size": 8}
    )
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    sizes = {"per_device_train_batch_size": 8 // accumulation // gpus, "gradient_accumulation_steps": accumulation}
    trainer = tiny.trainer(model, tiny.as_rows(new), watch, kind=kind, **plain, **sizes)
    if gpus > 1:
        trainer.args._n_gpu, trainer._train_batch_size = gpus, 8 // accumulation
    trainer.train()
    (twin.eval()(**old).loss + twin(**new).loss).backward()
    change = torch.cat([(a - b).flatten() for a, b in zip(twin.parameters(), model.parameters(), strict=True)])
    assert F.cosine_similarity(change, torch.cat([own.grad.flatten() for own in twin.parameters()]), dim=0) > 0.9999


class TwoPasses(torch.optim.SGD):
    """It asks for the gradient twice in each update, and uses the second."""

    def step(self, closure):
        closure()
        return super().step(closure)


@pytest.mark.parametrize(("accumulation", "optimizer"), [(1, torch.optim.SGD), (4, torch.optim.SGD), (1, TwoPasses)])
def test_lightning_adds_one_replayed_gradient_to_each_update(accumulation, optimizer):
    old, new, model, twin = tiny.rows("llama", 0), tiny.rows("llama", 1), tiny.build("llama"), tiny.build("llama")
    module = tiny.Wrapped(model)
    module.configure_optimizers = lambda: optimizer(model.parameters(), 0.1)
    protections = {"rank": 0, "distillation": 0}
    watch = mindgap.WatcherCallback([old, new], "run", switches=[0], memory=[old], stabilizer=protections)
    trainer = lightning.Trainer(max_steps=2, accumulate_grad_batches=accumulation, callbacks=[watch], **tiny.QUIET)
    trainer.fit(module, DataLoader([new] * 8, batch_size=None))
    by_hand = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(2):
        by_hand.zero_grad()
        (twin(**old).loss + twin(**new).loss).backward()
        by_hand.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class ScheduleFree(torch.optim.SGD):
    """It trains with the weights doubled."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.param_groups[0]["training"] = False

    @torch.no_grad()
    def train(self, mode=True):
        (group,) = self.param_groups
        for parameter in group["params"] if group["training"] != mode else ():
            parameter.mul_(1.1 if mode else 1 / 1.1)
        group["training"] = mode

    def eval(self):
        self.train(False)


def test_a_schedule_free_optimizer_is_scored_where_the_trainer_evaluates():
    (old, new), models = (tiny.rows("vit", task) for task in (0, 1)), [tiny.build("vit") for _ in range(2)]
    watch = mindgap.TrainerWatcher([old, new], "run", switches=[0])
    for model, callbacks in zip(models, ([watch], []), strict=True):
        given = {"optimizers": (ScheduleFree(model.parameters()), None), "eval_dataset": tiny.as_rows(old)}
        trainer = tiny.trainer(model, tiny.as_rows(new), *callbacks, given=given)
        trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(watch.watcher.latest["task_1/loss"])
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    with pytest.raises(mindgap.UserError, match="schedule-free"):
        mindgap.Stabilizer(model, ScheduleFree(model.parameters()))


class Hooked(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.validated = torch.nn.Linear(6, 3), []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] - 100) / 20 + self.trainer.training * torch.randn_like(batch[0]), batch[1]

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.validated.append(F.cross_entropy(self(batch[0]).float(), batch[1]).item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_lightning_is_scored_as_it_validates(precision):
    inputs = torch.randn(40, 6)
    data, modules = DataLoader([(100 + 20 * inputs, inputs[:, :3].argmax(1))], batch_size=None), []
    watch = mindgap.WatcherCallback([data, data], "run", switches=[0])
    for callbacks in ([watch], []):
        modules.append(Hooked())
        options = {"max_epochs": 4, "precision": precision, "num_sanity_val_steps": 0}
        lightning.Trainer(callbacks=[*callbacks, WeightAveraging()], **options, **tiny.QUIET).fit(
            modules[-1], data, data
        )
    watched = pd.read_csv("run/measures.csv").query("step > 0 and eval_task == 1")["value"].tolist()
    assert watched == pytest.approx(modules[1].validated, rel=1e-5)
    assert modules[0].validated == modules[1].validated


class StopsAFit(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop |= trainer.global_step == 6


class StopsATrainer(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 6


@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_that_is_stopped_early_saves_what_was_judged_and_can_go_on(loop, monkeypatch):
    monkeypatch.setattr("mindgap.methods.averaging.WINDOWS_PER_TASK", 2)
    old, new = tiny.rows("llama", 0), tiny.rows("llama", 1)

    def fit(folder, *others, resume=None):
        model, options = tiny.build("llama"), {"switches": [0], "memory": [old], "stabilizer": {"average": True}}
        if loop == "trainer":
            watch = mindgap.TrainerWatcher([old, new], f"{folder}/run", **options)
            saving = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 6, "eval_steps": 6}
            saving |= {"output_dir": folder, "given": {"eval_dataset": tiny.as_rows(new)}, "max_steps": 12}
            tiny.trainer(model, tiny.as_rows(new), watch, *others, **saving).train(resume and f"{resume}/checkpoint-6")
        else:
            watch = mindgap.WatcherCallback([old, new], f"{folder}/run", **options)
            callbacks, quiet = [ModelCheckpoint(folder, "last"), watch, *others], tiny.QUIET.copy()
            trainer = lightning.Trainer(max_epochs=4, callbacks=callbacks, **quiet | {"enable_checkpointing": True})
            data = DataLoader([new] * 3, batch_size=None)
            trainer.fit(tiny.Wrapped(model), data, ckpt_path=resume and f"{resume}/last.ckpt")
        return watch.watcher.summary

    stopped, saved = fit("early", StopsATrainer() if loop == "trainer" else StopsAFit()), tiny.build("llama")
    if loop == "trainer":
        saved = type(saved).from_pretrained("early/checkpoint-6")
    else:
        tiny.Wrapped(saved).load_state_dict(torch.load("early/last.ckpt")["state_dict"])
    assert stopped["steps"] == [0, 6]
    assert stopped["measures"]["loss"]["final"] == pytest.approx([loss_of(saved, old), loss_of(saved, new)])
    assert any("still 33% the model before" in note for note in stopped["notes"])  # (1 − 2/12)⁶
    assert fit("resumed", resume="early")["measures"]["loss"]["final"] == fit("whole")["measures"]["loss"]["final"]


class Logs(tiny.Wrapped):
    def training_step(self, batch):
        self.log("constant", 1.0, on_epoch=True, on_step=False, batch_size=1)
        return super().training_step(batch)


def test_early_stopping_saves_the_served_weights_and_reports_the_live_ones_too():
    old, new = tiny.rows("vit", 0), tiny.rows("vit", 1)
    watch = mindgap.WatcherCallback([old, new], "run", switches=[0], memory=[old])
    callbacks = [watch, EarlyStopping("constant", patience=1), ModelCheckpoint("saved", "last")]
    trainer = lightning.Trainer(max_epochs=40, callbacks=callbacks, **tiny.QUIET | {"enable_checkpointing": True})
    trainer.fit(Logs(tiny.build("vit")), DataLoader([new] * 2, batch_size=None))
    checkpoint = torch.load("saved/last.ckpt")
    final = pd.read_csv("run/measures.csv").query("step == 4 and eval_task == 2").set_index("readout")["value"]
    for readout, weights in {"served": checkpoint["state_dict"], "head": checkpoint["mindgap"][0]["live"]}.items():
        module = Logs(tiny.build("vit"))
        module.load_state_dict(weights)
        assert final[readout] == pytest.approx(loss_of(module, new))
    assert final["served"] != pytest.approx(final["head"])


def test_stochastic_weight_averaging_is_refused_where_it_would_clear_frozen_statistics():
    module, examples = Hooked(), (torch.randn(8, 6), torch.arange(8) % 3)
    module.layer = torch.nn.Sequential(torch.nn.BatchNorm1d(6), module.layer)
    module(examples[0])
    watch = mindgap.WatcherCallback([examples, examples], "run", switches=[0], memory=[examples])
    trainer = lightning.Trainer(max_epochs=2, callbacks=[watch, StochasticWeightAveraging(0.1)], **tiny.QUIET)
    with pytest.raises(mindgap.UserError, match="StochasticWeightAveraging clears"):
        trainer.fit(module, DataLoader([examples], batch_size=None))


def test_a_forgotten_switch_is_named(capsys, refusal):
    old, new = tiny.rows("vit", 0), tiny.rows("vit", 1)
    tiny.trainer(tiny.build("vit"), tiny.as_rows(new), mindgap.TrainerWatcher([old, new], "run", memory=[old])).train()
    said = capsys.readouterr().err
    assert ("give switches=[0]" in said, "1 of 2 tasks have ended" in said) == (True, True)
    assert "switches" in refusal("check", "run")
    with pytest.raises(mindgap.UserError, match="give a list of 1"):  # the second would never be replayed
        mindgap.TrainerWatcher([old, new], "run", memory=[old, old])
