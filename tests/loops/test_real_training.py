"""What real training has: activation checkpointing, quantized weights, masks, merged adapters and trl's trainers."""

import copy
import functools
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes
import datasets
import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

import mindgap

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def with_dropout(family):
    torch.manual_seed(0)
    sizes = tiny.TEXT | {"num_hidden_layers": 3}
    if family == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)).train()
    if family == "opt":  # It has no dropout layer, and only calls the function.
        return hf.OPTForCausalLM(hf.OPTConfig(**sizes, ffn_dim=16, word_embed_proj_dim=16, init_std=0.3)).train()
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, attention_dropout=0.2))
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, init_lora_weights=False)).train()


@pytest.mark.parametrize("replay_first", [False, True])
@pytest.mark.parametrize("checkpointing", ["reentrant", "not reentrant", "wrapper"])
@pytest.mark.parametrize("family", ["gpt2", "opt", "lora"])
def test_replay_under_checkpointing_gives_the_right_gradient_in_little_memory(family, checkpointing, replay_first):
    old, new = tiny.rows("llama", 0), tiny.rows("llama", 1) | {"use_cache": False}
    model, twin = with_dropout(family), with_dropout(family)
    model.config.use_cache = False
    if checkpointing == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, hf.GradientCheckpointingLayer))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters(), 0.1), distillation=0)
    stabilizer.start_task(old, steps=4)

    def saved_values(compute_loss):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
            return compute_loss(), sum(sizes)

    torch.manual_seed(1)
    if replay_first:
        replay_loss, kept = saved_values(stabilizer.replay_loss)
    new_loss = model(**new).loss
    if not replay_first:
        replay_loss, kept = saved_values(stabilizer.replay_loss)
    (new_loss + replay_loss).backward()

    torch.manual_seed(1)
    twin(**new).loss.backward()
    old_loss, kept_without_checkpointing = saved_values(lambda: twin.eval()(**old).loss)
    old_loss.backward()
    torch.testing.assert_close(gradient_of(model), gradient_of(twin), atol=1e-5, rtol=1e-4)
    assert kept < kept_without_checkpointing / 3
    assert model(**new).loss != model(**new).loss  # dropout is on again


def wide_model():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.TEXT | {"hidden_size": 64, "intermediate_size": 64}))


def quantized(bits):
    wide_model().save_pretrained("base")
    config = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    model = hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1)).train()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_ends_as_an_unwatched_one(bits, monkeypatch):
    # bitsandbytes repacks 4-bit weights in eval mode on some CPUs. Its kernel for those is replaced here, so that
    # every CPU takes that path.
    def multiply_packed(inputs, weight, bias=None, quant_state=None):
        if getattr(quant_state, "packing_format_for_cpu", False):
            unpack = bitsandbytes.functional._convert_weight_packed_for_cpu_inverse
            weight, quant_state = unpack(weight.data, copy.copy(quant_state))
            repacked.append(True)
        return multiply(inputs, weight, bias=bias, quant_state=quant_state)

    repacked, multiply = [], bitsandbytes.matmul_4bit
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", multiply_packed)
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    old, new = tiny.rows("llama", 0), tiny.rows("llama", 1)
    models = {mode: quantized(bits) for mode in ("alone", "watched", "stabilized")}
    results = {mode: tiny.train("plain", model, old, new, False, mode) for mode, model in models.items()}
    assert bool(repacked) == (bits == 4)
    torch.testing.assert_close(models["watched"].state_dict(), models["alone"].state_dict(), rtol=0, atol=0)
    for mode in ("watched", "stabilized"):
        watcher, served = results[mode]
        expected = (served or models[mode]).eval()(**old).loss.item()
        assert watcher.summary["measures"]["loss"]["final"][0] == pytest.approx(expected, rel=0.01)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that operations allocate."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info:
            self.size += result.nbytes
        return result


@pytest.mark.parametrize("kind", ["bf16", "8 bits"])
def test_the_end_of_training_copies_only_the_trainable_weights(kind):
    model = quantized(8) if kind == "8 bits" else wide_model().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stabilizer = mindgap.Stabilizer(model, optimizer)
    old = tiny.rows("llama", 0)
    stabilizer.start_task(old, steps=1)
    stabilizer.replay_loss().backward()
    optimizer.step()
    with Allocations() as allocations:
        stabilizer.remove()
    trainable_size = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert allocations.size < 1.6 * trainable_size

    def storages(module):
        states = [layer.state for layer in module.modules() if isinstance(layer, bitsandbytes.nn.Linear8bitLt)]
        return [state.CB.data_ptr() for state in states]

    assert storages(stabilizer.served) == storages(model)
    torch.testing.assert_close(stabilizer.served(**old).logits, model.eval()(**old).logits)


class Forgetful(nn.Module):
    """Eval mode changes it, in a way that depends on `flaw`."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.layer, self.helper = flaw, nn.Linear(4, 3), SimpleNamespace(is_flipped=False)
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.register_buffer("table", torch.arange(2**16))

    def forward(self, inputs):
        if not self.training and self.flaw == "half of a change" and not self.helper.is_flipped:
            self.layer.weight.data, self.helper.is_flipped = self.layer.weight.flip(0), True
        if not self.training and self.flaw == "frozen":
            self.frozen.round_()
        if not self.training and self.flaw == "table":
            self.table[5] = 0
        if not self.training and self.flaw == "layer.weight":
            self.layer.weight.copy_(self.layer.weight.sort(dim=0).values)  # Its norm and its sum stay the same.
        return (
            F.linear(inputs, self.layer.weight.flip(0) if self.helper.is_flipped else self.layer.weight) + self.frozen
        )


@pytest.mark.parametrize("tool", ["Watcher", "predict", "Stabilizer"])
@pytest.mark.parametrize("flaw", ["half of a change", "frozen", "table", "layer.weight"])
def test_a_model_that_evaluating_changes_is_refused(flaw, tool):
    torch.manual_seed(0)
    model, examples = Forgetful(flaw), (torch.randn(6, 4), torch.arange(6) % 3)
    if tool == "Stabilizer":
        stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters(), 0.1))
        start = functools.partial(stabilizer.start_task, examples, steps=3)
    else:
        predict = (lambda module, batch: (module(batch[0]), batch[1])) if tool == "predict" else None
        start = mindgap.Watcher(model, [examples], "run", predict=predict).end_task
    with pytest.raises(
        mindgap.UserError, match="changes its outputs" if flaw.startswith("half") else f"changes {flaw}"
    ):
        start()


def test_the_kl_is_unknown_once_an_adapter_is_merged():
    model, tasks = tiny.build("llama"), [tiny.rows("llama", task) for task in (0, 1)]
    watch = mindgap.TrainerWatcher(tasks, "run")
    for task in tasks:
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2))
        tiny.trainer(adapted, tiny.as_rows(task), watch).train()
        model = adapted.merge_and_unload()
    assert watch.watcher.summary["measures"].get("kl", {}).get("final", [None])[0] is None
    assert any("adapter is merged" in note for note in watch.watcher.summary["notes"])


class Masked(nn.Linear):
    def __init__(self, mask):
        super().__init__(8, 6)
        self.mask = mask
        self.register_buffer("is_hidden", torch.arange(6) >= 2)

    def forward(self, inputs):
        scores = super().forward(inputs)
        if self.mask == "added":
            return scores - 1000 * self.is_hidden
        return scores.masked_fill(self.is_hidden, self.mask)


@pytest.mark.parametrize("mask", [-100.0, -1000.0, -1e9, "added"])
def test_any_mask_on_unseen_classes_trains_as_minus_infinity_does(mask):
    def trained(mask):
        torch.manual_seed(0)
        model, inputs, labels = Masked(mask), torch.randn(40, 8), torch.arange(40) % 2
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stabilizer = mindgap.Stabilizer(model, optimizer)
        stabilizer.start_task((inputs, labels), steps=10)
        model.is_hidden[2:4] = False
        for _ in range(10):
            optimizer.zero_grad()
            (F.cross_entropy(model(inputs + 1), labels + 2) + stabilizer.replay_loss()).backward()
            optimizer.step()
        return model.weight

    torch.testing.assert_close(trained(mask), trained(-torch.inf))


@pytest.mark.parametrize("layout", ["image", "image, classes last", "signal", "signal, classes last", "softmax"])
def test_pixels_are_scored_right_or_refused_when_all_sizes_are_equal(layout):
    torch.manual_seed(0)
    shape = (6, 4, 4, 4) if "signal" not in layout else (6, 4, 4)
    convolution = nn.Conv1d(4, 4, 1) if "signal" in layout else nn.Conv2d(4, 4, 1)
    model = nn.Linear(4, 4) if "last" in layout else convolution
    inputs = torch.randn(shape)
    labels = model(inputs).argmax(dim=-1 if "last" in layout else 1)
    labels[:3] = (labels[:3] + 1) % 4  # so half are wrong
    if layout == "softmax":
        with pytest.raises(mindgap.UserError, match="second dimension or in the last"):
            mindgap.Watcher(nn.Sequential(model, nn.Softmax(dim=1)), [(inputs, labels)], "run").end_task()
        return
    watcher = mindgap.Watcher(model, [(inputs, labels)], "run")
    watcher.end_task()
    assert watcher.latest["task_1/accuracy"] == 50


def test_a_refused_resume_moves_nothing():
    model, examples = nn.Linear(4, 3), (torch.randn(6, 4), torch.arange(6) % 3)
    earlier = mindgap.Watcher(model, [examples, examples], "run")
    earlier.end_task()
    files = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    other = examples[0] + 1, examples[1]
    with pytest.raises(mindgap.UserError, match="other examples"):
        mindgap.Watcher(model, [other, other], "run").load_state_dict(earlier.state_dict())
    assert {path: path.read_bytes() for path in Path("run").glob("[!.]*")} == files


TEXTS = ["a b c d e", "b c d", "f g h i j k l", "c d e f", "m n", "k l m n o", "d e f g h i", "p q a"]


@pytest.mark.parametrize(
    "config",
    [
        {"min_length": 12, "suppress_tokens": [6, 7, 8], "bad_words_ids": [[9]], "forced_eos_token_id": 2},
        {"stop_strings": ["b"], "do_sample": True, "num_return_sequences": 3, "guidance_scale": 2.0},
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_sampled_text_is_independent_of_the_generation_config(config, lora):
    model = tiny.build("llama")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    expected = mindgap.sample_memory(model, tiny.tokenizer(), rows=8, length=12)
    model.generation_config.update(**config)
    torch.testing.assert_close(mindgap.sample_memory(model, tiny.tokenizer(), rows=8, length=12), expected)
    assert all(getattr(model.generation_config, name) == value for name, value in config.items())


def test_a_padding_free_trainer_replays_what_a_padding_one_does():
    def replayed(**options):
        watch = mindgap.TrainerWatcher([TEXTS, TEXTS], "run", switches=[0], memory=[TEXTS])
        data = [{"text": text} for text in TEXTS]
        tiny.trainer(
            tiny.build("llama"), data, watch, kind=tiny.SFTTrainer, max_steps=1, max_length=None, **options
        ).train()
        state = watch._stabilizer.state_dict()
        return state["replay_size"], state["memory"], watch.watcher.summary["measures"]["loss"]["before"][0]

    size, *rest = replayed(padding_free=True)
    assert size == 4
    torch.testing.assert_close(rest, replayed()[1:])


def preference_trainer(name, model, watch):
    options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "disable_tqdm": True}
    options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    columns, given = {"prompt": TEXTS}, {"ref_model": copy.deepcopy(model)}
    if name == "DPO":
        columns |= {"chosen": [" a b"] * 8, "rejected": [" a b"] * 8}
    elif name == "KTO":
        columns |= {"completion": [" a b"] * 8, "label": [True, False] * 4}
    else:
        options |= {"num_generations": 2, "max_completion_length": 3}
        given = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    data = datasets.Dataset.from_dict(columns)
    given |= {"train_dataset": data, "processing_class": tiny.tokenizer(), "callbacks": [watch(data)]}
    return getattr(trl, f"{name}Trainer")(model, args=getattr(trl, f"{name}Config")("out", **options), **given)


@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO"])
def test_trls_other_trainers_take_plain_texts_and_refuse_their_own_examples(name):
    refusing = preference_trainer(name, tiny.build("llama"), lambda data: mindgap.TrainerWatcher([data], "run"))
    with pytest.raises(mindgap.UserError, match="Give a list of plain texts"):
        refusing.train()

    model, twin = tiny.build("llama"), tiny.build("llama")
    stabilizer = {"rank": 0, "replay_size": len(TEXTS)}
    watch = mindgap.TrainerWatcher([TEXTS, TEXTS], "run", switches=[0], memory=[TEXTS], stabilizer=stabilizer)
    preference_trainer(name, model, lambda _: watch).train()
    texts = [torch.tensor(tiny.tokenizer()(text + " </s>")["input_ids"]) for text in TEXTS]
    logits = torch.cat([twin(input_ids=tokens[None]).logits[0, :-1] for tokens in texts])
    loss = F.cross_entropy(logits, torch.cat([tokens[1:] for tokens in texts]))
    assert watch.watcher.summary["measures"]["loss"]["before"][0] == pytest.approx(loss.item())
    if name != "KTO":  # The others' own gradient is 0 on these data, so the update is one replayed gradient.
        loss.backward()
        change = torch.cat([(a - b).flatten() for a, b in zip(twin.parameters(), model.parameters(), strict=True)])
        torch.testing.assert_close(change, gradient_of(twin), atol=1e-4, rtol=1e-3)
