"""Tiny real models of many families, rows for them, and the four loops."""

import datasets
import lightning
import peft
import tokenizers
import torch
import transformers as hf
import trl
from torch.utils.data import DataLoader, SequentialSampler

import mindgap

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<user>", "<bot>", *"abcdefghijklmnopq", "<image>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<user> ' if m.role == 'user' else '<bot> ' }}{{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<bot> {% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | TOKENS | {"initializer_range": 0.3}
PAIR = TOKENS | {"d_model": 16, "decoder_start_token_id": 1, "init_std": 0.3}
PAIR |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def tokenizer(chat=False):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE if chat else None, **special)


def _paired(kind, config, encoder, decoder):
    config = config.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    return kind(config)


def _llava():
    parts = {"vision_config": hf.CLIPVisionConfig(**VISION), "text_config": hf.LlamaConfig(**TEXT)}
    config = hf.LlavaConfig(**parts, image_token_index=23, image_seq_length=4, vision_feature_layer=-1)
    return hf.LlavaForConditionalGeneration(config)


def _gemma3():
    parts = {"vision_config": VISION, "text_config": TEXT | {"head_dim": 8, "num_key_value_heads": 1}}
    return hf.Gemma3ForConditionalGeneration(hf.Gemma3Config(**parts, image_token_index=23, mm_tokens_per_image=4))


def _whisper():
    sound = {"num_mel_bins": 4, "max_source_positions": 4, "max_target_positions": 16, "begin_suppress_tokens": None}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**PAIR, **sound))


def _prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), config)


_EXPERTS = {"num_key_value_heads": 1, "num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.0}
# How to build it, its inputs, and its labels.
FAMILIES = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), "text", "same"),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)), "text", "same"),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, **_EXPERTS)), "text", "same"),
    "prompt tuning": (_prompt_tuning, "text", "same"),
    "llava": (_llava, "both", "same"),
    "gemma 3": (_gemma3, "both", "same"),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, num_labels=3)), "text", "row"),
    "tagger": (lambda: hf.BertForTokenClassification(hf.BertConfig(**TEXT, num_labels=3)), "text", "tags"),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), "text", "same"),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=3)), "image", "row"),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(**TOKENS, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=1)
        ),
        "text",
        "other",
    ),
    "nllb": (
        lambda: hf.M2M100ForConditionalGeneration(
            hf.M2M100Config(**PAIR, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
        ),
        "text",
        "other",
    ),
    "whisper": (_whisper, "sound", "other"),
    "trocr": (
        lambda: _paired(
            hf.VisionEncoderDecoderModel, hf.VisionEncoderDecoderConfig, hf.ViTConfig(**VISION), hf.TrOCRConfig(**PAIR)
        ),
        "image",
        "other",
    ),
    "bert to bert": (
        lambda: _paired(hf.EncoderDecoderModel, hf.EncoderDecoderConfig, hf.BertConfig(**TEXT), hf.BertConfig(**TEXT)),
        "text",
        "other",
    ),
}
FOR_SFT = "llama", "gpt2", "mixtral"


def build(family, lora=False):
    torch.manual_seed(0)
    model = FAMILIES[family][0]()
    if lora:
        linear = [
            n
            for n, own in model.named_modules()
            if type(own).__name__ in ("Linear", "Conv1D") and "layer" in n.lower() + "layer" * (".h." in n)
        ]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=linear, init_lora_weights=False))
    return model


def rows(family, task, count=8):
    """Task 0 counts upwards, and task 1 downwards."""
    _, inputs, labels = FAMILIES[family]
    draws = torch.Generator().manual_seed(task)
    tokens = 6 + (torch.randint(17, (count, 1), generator=draws) + (1 - 2 * task) * torch.arange(6)) % 17
    given = {"input_ids": torch.cat([torch.full((count, 4), 23), tokens], 1) if inputs == "both" else tokens}
    given = {} if inputs in ("image", "sound") else given | {"attention_mask": torch.ones_like(given["input_ids"])}
    if inputs in ("image", "both"):
        given["pixel_values"] = torch.randn(count, 3, 8, 8, generator=draws)
    if inputs == "sound":
        given["input_features"] = torch.randn(count, 4, 8, generator=draws)
    if family == "gemma 3":
        given["token_type_ids"] = (given["input_ids"] == 23).long()
    same = given.get("input_ids", tokens).masked_fill(given.get("input_ids", tokens) == 23, -100)
    given["labels"] = {"same": same, "row": tokens[:, 0] % 3, "tags": tokens % 3, "other": tokens[:, 1:].clone()}[
        labels
    ]
    return given


def as_rows(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*(own.tolist() for own in batch.values()), strict=True)]


class InOrder:
    def _get_train_sampler(self, train_dataset=None):
        return SequentialSampler(self.train_dataset)


class Trainer(InOrder, hf.Trainer):
    pass


class SFTTrainer(InOrder, trl.SFTTrainer):
    pass


def trainer(model, data, *callbacks, kind=Trainer, given=(), **more):
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False, "output_dir": "out"}
    if issubclass(kind, trl.SFTTrainer):
        arguments, given = (
            trl.SFTConfig(**options | {"pad_to_multiple_of": None} | more),
            {"processing_class": tokenizer(), **dict(given)},
        )
        return kind(model, arguments, train_dataset=datasets.Dataset.from_list(data), callbacks=[*callbacks], **given)
    arguments = hf.TrainingArguments(**options | {"remove_unused_columns": False, "label_names": ["labels"]} | more)
    return kind(model, arguments, train_dataset=data, callbacks=[*callbacks], **dict(given))


class Wrapped(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, labels=None, **inputs):
        return self.model(**inputs, labels=labels)

    def training_step(self, batch):
        return self(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([own for own in self.parameters() if own.requires_grad], 0.01)


def train(loop, model, old, new, bf16, mode):
    """Four updates on `new`, `alone`, `watched` or `stabilized`. Returns the Watcher and the served module."""
    options = {"dense": 2} | ({"stabilizer": {"average": True}, "memory": [old]} if mode == "stabilized" else {})
    torch.manual_seed(1)
    if loop == "plain":
        return _plain(model, old, new, bf16, mode)
    kind = mindgap.WatcherCallback if loop == "lightning" else mindgap.TrainerWatcher
    watch = kind([old, new], "run", switches=[0], **options)
    callbacks = [] if mode == "alone" else [watch]
    if loop == "lightning":
        precision = "bf16-mixed" if bf16 else "32-true"
        own = lightning.Trainer(max_steps=4, accelerator="cpu", precision=precision, callbacks=callbacks, **QUIET)
        own.fit(Wrapped(model.train()), DataLoader([new], batch_size=None))
        return watch.watcher, watch.served and watch.served.model
    trainer(model, as_rows(new), *callbacks, kind=SFTTrainer if loop == "sft" else Trainer, bf16=bf16).train()
    return watch.watcher, watch.served


def _plain(model, old, new, bf16, mode):
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 0.01)
    stabilizer = mindgap.Stabilizer(model, optimizer, average=True) if mode == "stabilized" else None
    watcher = (
        None
        if mode == "alone"
        else mindgap.Watcher(model.train(), [old, new], "run", dense=2, served=stabilizer and stabilizer.served)
    )
    if watcher:
        watcher.end_task()
    if stabilizer:
        stabilizer.start_task(old, steps=24)
    for _ in range(4):
        with torch.autocast("cpu", enabled=bf16):
            loss = model.train()(**new).loss + (stabilizer.replay_loss() if stabilizer else 0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if watcher:
            watcher.step()
    if stabilizer:
        stabilizer.load_served()
    if watcher:
        watcher.end_task()
    return watcher, stabilizer and stabilizer.served
