"""`compare` and `repair` on real Hugging Face models, against what transformers itself computes for them."""

import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import peft
import pytest
import tiny
import tiny_texts
import torch
import transformers as hf
from tiny_texts import NEW_TOPICS, OLD_TOPICS, accuracy_of, counting, loss_of, on_topics, save, write_rows

import mindgap
from mindgap.cli.main import run_command
from mindgap.deploy.huggingface.texts import TextExample, split_examples

LANGUAGE = ["base", "tuned", "old.jsonl", "--new-data", "new.jsonl"]
CLASSIFIER = ["deployed", "widened", "old_topics.jsonl", "--new-data", "new_topics.jsonl"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_texts.write_language_models(folder)
    tiny_texts.write_classifiers(folder)
    return folder


@pytest.fixture(autouse=True)
def _models(trained, _isolated):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def result_in(folder):
    return json.loads(Path(folder, "check.json").read_text("utf-8"))


def contents_of(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def old_loss(verdict, key="final"):
    return verdict.details["measures"]["loss"][key][0]


def test_a_language_models_losses_are_those_of_transformers():
    assert run_command(["compare", *LANGUAGE]) == 1
    loss = result_in("comparison")["measures"]["loss"]
    for key, model in (("before", "base"), ("final", "tuned")):
        assert loss[key] == pytest.approx([loss_of(model, rows_of(f"{name}.jsonl")) for name in ("old", "new")], 1e-4)

    # The user's texts are only on the page that others cannot read.
    assert "Old texts that got worst" in Path("comparison/check.html").read_text("utf-8")
    assert Path("comparison/check.html").stat().st_mode & 0o077 == 0
    for name in ("check.md", "check.json"):
        assert "a b c" not in Path("comparison", name).read_text("utf-8")


def test_a_model_passes_against_itself_on_text_that_it_writes():
    verdict = mindgap.compare("base", "base")
    assert (verdict.verdict, verdict.details["measures"]["loss"]["final_drop"]) == ("PASSED", 0)
    assert "wrote its own" in verdict.markdown
    assert mindgap.compare("base", "tuned").verdict == "FAILED"


def test_too_little_evidence_is_undecided():
    assert "at least 20 test texts" in mindgap.compare("base", "base", pd.DataFrame(counting(5, 1, 0))).reasons[0]
    save(hf.LlamaForCausalLM(hf.LlamaConfig(**tiny_texts.SIZES)), "untrained")
    assert "not clearly better than guessing" in mindgap.compare("untrained", "untrained", "old.jsonl").reasons[0]


@pytest.mark.parametrize("layout", ["messages", "completion", "chat completion", "parquet"])
def test_only_the_reply_is_scored(layout):
    tiny.tokenizer(chat=True).save_pretrained("tuned")  # The base model has no chat template.
    pairs = [(row["text"][:5], row["text"][5:]) for row in counting(30, 1, 5)]
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt, reply in pairs]
    texts = [(f"<user> {prompt} </s> <bot>", reply) for prompt, reply in pairs]
    data = "data.jsonl"
    if layout == "completion":
        write_rows(data, [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
        texts = pairs
    elif layout == "chat completion":
        write_rows(data, [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats])
    elif layout == "messages":
        write_rows(data, [{"messages": chat} for chat in chats])
    else:
        data = "data.parquet"
        pd.DataFrame({"messages": chats}).to_parquet(data)

    model = hf.AutoModelForCausalLM.from_pretrained("base")
    batch = tiny_texts.batch_of(model, [{"text": f"{prompt} {reply} </s>"} for prompt, reply in texts])
    batch["labels"][:, : len(texts[0][0].split())] = -100
    assert old_loss(mindgap.compare("base", "tuned", data), "before") == pytest.approx(model(**batch).loss.item(), 1e-4)


def test_a_csv_file_may_have_one_column():
    pd.DataFrame(rows_of("old.jsonl")).rename(columns={"text": "Text"}).to_csv(
        "old.csv", index=False, encoding="utf-16"
    )
    assert old_loss(mindgap.compare("base", "tuned", "old.csv")) == old_loss(
        mindgap.compare("base", "tuned", "old.jsonl")
    )


def test_the_best_checkpoint_that_passes_is_named():
    shutil.copytree("tuned", "trainer", dirs_exist_ok=True)  # as after trainer.save_model()
    assert run_command(["compare", "base", "trainer", "old.jsonl", "--new-data", "new.jsonl"]) == 0
    result = result_in("comparison")
    verdicts = [(entry["name"], entry["step"], entry["verdict"]) for entry in result["checkpoints"]]
    assert verdicts[1:] == [("checkpoint-4", 4, "PASSED"), ("checkpoint-100", 100, "FAILED"), (".", None, "FAILED")]
    assert result["best"] == "checkpoint-4"
    assert result["headline"] == "PASSED: Ship checkpoint-4. Do not ship the final model, whose verdict is FAILED."
    assert result["measures"]["loss"]["final"][0] == pytest.approx(
        loss_of("trainer/checkpoint-4", rows_of("old.jsonl")), 1e-4
    )

    for step in (2, 4):
        shutil.rmtree(f"trainer/checkpoint-{step}")
    verdict = mindgap.compare("base", "trainer", "old.jsonl")
    assert (verdict.exit_code, verdict.details["best"]) == (1, None)


def test_classes_are_matched_by_name():
    verdict = mindgap.compare("deployed", "widened", "old_topics.jsonl", new_data="new_topics.jsonl")
    figures = verdict.details["figures"]
    old, new = rows_of("old_topics.jsonl"), rows_of("new_topics.jsonl")
    assert verdict.verdict == "FAILED"
    assert figures["drops"][0]["before"] == pytest.approx(accuracy_of("deployed", old))
    assert figures["drops"][0]["after"] == pytest.approx(accuracy_of("widened", old))
    assert figures["new"][0]["after"] == pytest.approx(accuracy_of("widened", new))

    # Gains on new classes among the old data hide nothing.
    mixed = pd.DataFrame(old + on_topics(900, NEW_TOPICS, 9))
    mixed_figures = mindgap.compare("deployed", "widened", mixed, new_data="new_topics.jsonl").details["figures"]
    assert mixed_figures["drops"] == figures["drops"]


def test_numbers_are_labels_only_if_it_is_known_what_they_stand_for():
    table = pd.DataFrame(rows_of("old_topics.jsonl"))
    expected = mindgap.compare("deployed", "widened", table).details["limits"]
    numbered = table.assign(label=table["label"].map(OLD_TOPICS[::-1].index))
    with pytest.raises(mindgap.UserError, match="Give each label as its name"):
        mindgap.compare("deployed", "deployed", numbered)

    names = datasets.ClassLabel(names=OLD_TOPICS[::-1])
    datasets.Dataset.from_pandas(numbered).cast_column("label", names).to_parquet("old.parquet")
    assert mindgap.compare("deployed", "widened", "old.parquet").details["limits"] == expected

    unnamed = tiny_texts.label_settings(["LABEL_2", "LABEL_1", "LABEL_0"])
    save(hf.AutoModelForSequenceClassification.from_pretrained("deployed", **unnamed), "unnamed")
    assert mindgap.compare("unnamed", "unnamed", numbered).details["limits"]["max_drop"]["before"] > 95


@pytest.mark.parametrize("tied_layer", ["embed_tokens", "lm_head"])
def test_an_adapter_on_one_of_two_tied_layers(tied_layer, refusal):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[tied_layer, "v_proj"]))
    tiny_texts.train(adapted, rows_of("new.jsonl"), 20, 0.02).save_pretrained("adapter")
    expected = adapted(**tiny_texts.batch_of(model, rows_of("old.jsonl"))).loss.item()
    assert old_loss(mindgap.compare("base", "adapter", "old.jsonl")) == pytest.approx(expected, 1e-3)
    limits = {"max_drop": "off", "max_flips": "off", "max_measure_drop": {"loss": 100}}
    assert mindgap.repair("adapter", "merged", base="base", old_data="old.jsonl", new_data="new.jsonl", **limits)
    assert loss_of("merged", rows_of("old.jsonl")) == pytest.approx(expected, 1e-3)

    Path("base").rename("other")
    assert "which cannot be found" in refusal("compare", "other", "adapter", "old.jsonl")
    shutil.copytree("tuned", "adapter", dirs_exist_ok=True)
    assert "both a whole model and an adapter" in refusal("compare", "other", "adapter", "old.jsonl")


def test_texts_are_cut_to_a_short_context():
    long_texts = pd.DataFrame({"text": ["a b " * 50, "c " * 40, ""], "label": "apple"})
    save(hf.GPT2LMHeadModel(hf.GPT2Config(**tiny_texts.SIZES, n_positions=24)), "gpt2")
    assert "2 of 2 texts were cut to 24 tokens" in mindgap.compare("gpt2", "gpt2", long_texts).markdown
    config = hf.RobertaConfig(**tiny_texts.SIZES, max_position_embeddings=24, **tiny_texts.label_settings(OLD_TOPICS))
    save(hf.RobertaForSequenceClassification(config), "roberta")
    assert "cut to 23 tokens" in mindgap.compare("roberta", "roberta", long_texts[:2]).markdown


def test_a_diverged_model_fails():
    for name, auto_class in (("tuned", hf.AutoModelForCausalLM), ("widened", hf.AutoModelForSequenceClassification)):
        model = auto_class.from_pretrained(name)
        next(model.parameters()).data.fill_(torch.nan)
        model.save_pretrained(name)
    assert run_command(["compare", *LANGUAGE]) == run_command(["compare", *CLASSIFIER]) == 1


def test_a_repaired_language_model_keeps_more_than_a_blend():
    inputs = contents_of("base", "tuned")
    assert run_command(["repair", "base", "tuned", "--new-data", "new.jsonl", "--out", "fixed"]) == 0
    assert mindgap.repair("tuned", "blended", base="base", new_data="new.jsonl", method="blend")
    assert contents_of("base", "tuned") == inputs

    old, new = (
        {name: loss_of(name, rows) for name in ("base", "tuned", "fixed", "blended")}
        for rows in (counting(100, 1, 7), counting(100, -1, 8))
    )
    assert old["fixed"] - old["base"] < 0.1 < 1 < old["tuned"] - old["base"]
    assert new["fixed"] < new["blended"] / 2
    model = hf.AutoModelForCausalLM.from_pretrained("fixed")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert hf.AutoTokenizer.from_pretrained("fixed").get_vocab() == tiny.tokenizer().get_vocab()


def test_a_repaired_classifier_knows_the_old_and_the_new_classes(refusal):
    with_added_token = hf.AutoModelForSequenceClassification.from_pretrained("widened")
    with_added_token.resize_token_embeddings(len(tiny.WORDS) + 1)
    with_added_token.save_pretrained("widened")
    assert run_command(["repair", *CLASSIFIER, "--out", "fixed"]) == 0
    old, new = on_topics(300, OLD_TOPICS, 7), on_topics(200, NEW_TOPICS, 8)
    assert accuracy_of("widened", old) < 50
    assert min(accuracy_of("fixed", old), accuracy_of("fixed", new)) > 95
    assert result_in("fixed")["figures"]["drops"][0]["rows"] == pytest.approx(200, abs=3)  # a third of the old data
    assert "already exists" in refusal("repair", *CLASSIFIER, "--out", "fixed")


def test_no_model_is_written_if_nothing_passes():
    before = set(Path().iterdir())
    assert (
        run_command(
            ["repair", *CLASSIFIER, "--method", "blend", "--min-new", "100", "--max-flips", "0", "--out", "fixed"]
        )
        == 1
    )
    assert set(Path().iterdir()) == before


def test_a_repair_that_fails_on_the_confirming_examples_is_not_written(monkeypatch):
    monkeypatch.setattr(
        "mindgap.deploy.huggingface.repair._save",
        lambda _, __, folder: shutil.copytree("widened", folder, dirs_exist_ok=True),
    )
    verdict = mindgap.repair(
        "widened", "fixed", base="deployed", old_data="old_topics.jsonl", new_data="new_topics.jsonl"
    )
    assert (verdict.verdict, verdict.folder, Path("fixed").exists()) == ("FAILED", None, False)
    assert "did not hold on the examples that confirm it" in verdict.details["headline"]


def test_an_adapter_on_bf16_weights_with_added_tokens():
    save(hf.AutoModelForCausalLM.from_pretrained("base").bfloat16(), "base")
    model = hf.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    tiny_texts.train(adapted, rows_of("new.jsonl"), 30, 0.01).save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    Path("moved").mkdir()
    Path("base").rename("moved/base")  # The adapter names a folder that is no longer there.

    expected = adapted(**tiny_texts.batch_of(model, rows_of("old.jsonl"))).loss.item()
    assert old_loss(mindgap.compare("moved/base", "adapter", "old.jsonl")) == pytest.approx(expected, 1e-3)
    assert mindgap.repair("adapter", "fixed", base="moved/base", old_data="old.jsonl", new_data="new.jsonl")
    fixed = hf.AutoModelForCausalLM.from_pretrained("fixed")
    assert (fixed.dtype, fixed.config.vocab_size) == (torch.bfloat16, len(tokenizer))
    assert loss_of("fixed", counting(100, 1, 7)) < loss_of("moved/base", counting(100, 1, 7)) + 0.12


def test_a_classifiers_adapter_needs_the_names_of_new_classes(refusal):
    settings = tiny_texts.label_settings([*OLD_TOPICS, *NEW_TOPICS])
    model = hf.AutoModelForSequenceClassification.from_pretrained("deployed", ignore_mismatched_sizes=True, **settings)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    tiny_texts.train(adapted, rows_of("new_topics.jsonl"), 20, 0.01).save_pretrained("adapter/checkpoint-20")
    assert "model.config.save_pretrained" in refusal("compare", "deployed", "adapter", "old_topics.jsonl")

    model.config.save_pretrained("adapter")
    batch = tiny_texts.batch_of(model, rows_of("new_topics.jsonl"))
    expected = 100 * (adapted(**batch).logits.argmax(dim=1) == batch["labels"]).float().mean().item()
    verdict = mindgap.compare("deployed", "adapter", "old_topics.jsonl", new_data="new_topics.jsonl")
    assert verdict.details["figures"]["new"][0]["after"] == pytest.approx(expected)


def test_a_models_own_code_is_not_run_without_trust(refusal):
    config = json.loads(Path("tuned/config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    Path("tuned/config.json").write_text(json.dumps(config))
    Path("tuned/custom.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()")
    assert "add --trust" in refusal("compare", *LANGUAGE)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare base widened old.jsonl", "widened is a text classifier, but base is a language model"),
        ("compare deployed widened", "cannot write its own old data"),
        ("compare deployed widened old.jsonl", "needs the columns text and label"),
        ("compare base tuned old.jsonl --new-data old.jsonl", "both the old and the new data"),
        ("compare base tuned old.jsonl --slice text", "only --label applies"),
        ("compare base old.jsonl", "has to be one too"),
        ("compare base nobody/nothing", "MINDGAP_OFFLINE is set, and it is not cached"),
        ("compare old.jsonl new.jsonl --new-data new.jsonl", "applies only to two Hugging Face models"),
        ("compare base tuned --out deployed", "holds a model"),
        ("repair base tuned --out fixed", "--new-data"),
        ("repair tuned --out fixed", "give its base model too"),
        ("repair base tuned --new-data new.jsonl --out tuned/fixed", "never changes"),
        ("repair widened deployed new_topics.jsonl --new-data old_topics.jsonl --out fixed", "has no output for"),
    ],
)
def test_refusals(line, message, refusal):
    assert message in refusal(*line.split())
    assert not list(Path().glob("*fixed"))


def test_models_that_cannot_be_compared_fairly_are_refused(refusal):
    tokenizer = json.loads(Path("tuned/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("tuned/tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different tokenizers" in refusal("compare", *LANGUAGE)
    shutil.copytree("tuned", "trainer/checkpoint-50")
    assert "not from one training run" in refusal("compare", "base", "trainer", "old.jsonl")
    with_start_token = tiny.tokenizer()
    with_start_token.add_bos_token = True
    with_start_token.save_pretrained("tuned")
    assert "different tokenizers" in refusal("compare", *LANGUAGE)

    config = Path("deployed/config.json").read_text()
    hf.AutoModel.from_pretrained("deployed").save_pretrained("deployed")
    Path("deployed/config.json").write_text(config)
    assert "no trained weights of the right shape for classifier.bias" in refusal("compare", *CLASSIFIER)


@pytest.mark.parametrize("has_split", [False, True])
def test_the_three_splits_share_no_text_and_each_has_every_class(has_split):
    rows = on_topics(90, OLD_TOPICS, 0) + on_topics(6, ["eggs"], 1)
    rows += [row | {"text": f" {row['text'].upper()}"} for row in rows]
    examples = [
        TextExample(row["text"], label=row["label"], is_for_training=index % 96 % 2 == 0 if has_split else None)
        for index, row in enumerate(rows)
    ]
    splits = split_examples(examples, max_fit=20, max_tested=12)
    assert list(map(len, splits)) == [20, 12, 12]
    assert len({examples[index].text.lower().strip() for split in splits for index in split}) == 44
    assert [len({examples[index].label for index in split}) for split in splits] == [4, 4, 4]
    if has_split:
        assert [{examples[index].is_for_training for index in split} for split in splits] == [{True}, {False}, {False}]
