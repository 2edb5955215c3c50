"""`mindgap repair` on a fine-tuned Hugging Face model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from torch import Tensor

from mindgap.deploy.gate.blend_search import BlendSearch
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.measures import MeasureLimits
from mindgap.deploy.gate.verdict_files import store_verdict
from mindgap.deploy.huggingface.classifier import widen_head
from mindgap.deploy.huggingface.encoding import MAX_BATCH_TOKENS, EncodedText, compute_logits, encode
from mindgap.deploy.huggingface.inputs import TextData, load_pair, make_scorer, read_texts, without_new_examples
from mindgap.deploy.huggingface.language import SELF_WRITTEN_NOTE, write_own_texts
from mindgap.deploy.huggingface.loading import LoadedModel, add_new_tokens, load_model, quiet_transformers
from mindgap.deploy.huggingface.sources import ModelSource
from mindgap.deploy.huggingface.texts import split_examples
from mindgap.deploy.repair.draft import draft_folder, require_new_folder
from mindgap.deploy.repair.search import NOTHING_PASSES, Repair, find_repair
from mindgap.methods.repair.teacher import Teacher
from mindgap.models.devices import best_device, true_fp32
from mindgap.run.interpolation import Weights
from mindgap.support.errors import UserError
from mindgap.support.progress import stage
from mindgap.support.randomness import generator


@dataclass(frozen=True)
class Recipe:
    """The settings of a repair for one kind of model.

    Attributes:
        steps: The number of steps of distillation.
        old_importance: How many times as much the old examples count in it as the new ones.
        old_batch_size: The most old examples in one step.
        new_batch_size: The most new examples in one step.
        old_tested: The most old examples of each task that choose the repair. As many others confirm it.
        new_tested: The same for the new examples.
    """

    steps: int
    old_importance: float
    old_batch_size: int
    new_batch_size: int
    old_tested: int
    new_tested: int


# A text gives a language model many predictions, and a classifier only one.
LANGUAGE_RECIPE = Recipe(steps=20, old_importance=2, old_batch_size=8, new_batch_size=4, old_tested=64, new_tested=32)
CLASSIFIER_RECIPE = Recipe(
    steps=100, old_importance=6, old_batch_size=16, new_batch_size=16, old_tested=5000, new_tested=1000
)


@dataclass(frozen=True)
class _SplitTexts:
    """The old or the new examples, split into those that fit the repair, that choose it and that confirm it."""

    fit: list[EncodedText]
    choose: list[EncodedText]
    confirm: list[EncodedText]


def repair_model(
    base_source: ModelSource,
    tuned_source: ModelSource,
    data: TextData,
    out: Path,
    method: str,
    limits: Limits,
    measure_limits: MeasureLimits,
    allow_undecided: bool,
    trust: bool,
) -> Judgement:
    """Repair a fine-tuned model, and save it to `out` with its verdict, unless that is FAILED.

    The verdict is on the saved model, loaded again, and on examples that neither fitted nor chose it.
    """
    if data.new is None:
        raise UserError("A repair needs examples of what the model was fine-tuned on. Give them with --new-data.")
    folders = [source.location for source in (base_source, tuned_source) if isinstance(source.location, Path)]
    require_new_folder(out, folders)

    with draft_folder(out) as draft, quiet_transformers(), true_fp32():
        base, model = load_pair(base_source, tuned_source, trust)
        recipe = CLASSIFIER_RECIPE if model.is_classifier else LANGUAGE_RECIPE
        before, head_parameters, is_new_class = _weights_before(base, model)
        old, new, notes = _read_and_split(data, base, model, recipe)
        with stage(f"Testing {base.name}"):
            choosing = make_scorer(base, old.choose, new.choose, with_replies=False)
            confirming = make_scorer(base, old.confirm, new.confirm)
        old_fit = _examples_for_old_teacher(old.fit, base, model)
        del base

        def evaluate(weights: Weights) -> Evidence:
            model.module.load_state_dict(weights, strict=False)
            return choosing.evidence(model)

        def make_teachers() -> tuple[Teacher, Teacher] | None:
            if not old_fit:
                return None
            old_batches = _batches(old_fit, recipe.steps, recipe.old_batch_size)
            new_batches = _batches(new.fit, recipe.steps, recipe.new_batch_size)
            logits = partial(compute_logits, model)
            old_teacher = Teacher(before, old_batches, logits, is_new_class, recipe.old_importance)
            return old_teacher, Teacher(after, new_batches, logits)

        after = {name: tensor.clone() for name, tensor in _weights(model).items()}
        search = BlendSearch(before, after, evaluate, limits, measure_limits, head_parameters, is_new_class)
        model.module.to(best_device())
        repair = find_repair(search, method, model.module, make_teachers)
        if not repair.best:
            return Judgement(failures=[NOTHING_PASSES], blends=repair.blends)

        _save(model, repair.weights, draft)
        with stage("Confirming the saved model"):
            saved = load_model(ModelSource(draft), trust)
            saved.module.to(best_device())
            judgement = judge(confirming.evidence(saved), limits, measure_limits)
        description = _describe_repair(repair, base_source, tuned_source)
        judgement.notes = [*description, *model.notes, *notes, *judgement.notes]
        judgement.allows_undecided = allow_undecided
        judgement.blends = repair.blends
        judgement.best_blend = repair.best
        judgement.shows_texts = True
        if judgement.failures:
            judgement.lead = "The repair did not hold on the examples that confirm it, so nothing was written."
            judgement.remedy = "With few test examples, that can be chance. Give more, or allow a larger drop."
        else:
            store_verdict(judgement, draft)
            draft.replace(out)
    return judgement


def _weights(model: LoadedModel) -> Weights:
    """Return the weights that a model stores, with a tied weight under only its first name."""
    named = dict(model.module.named_parameters()) | dict(model.module.named_buffers())
    return {name: tensor for name, tensor in model.module.state_dict().items() if name in named}


def _weights_before(base: LoadedModel, tuned: LoadedModel) -> tuple[Weights, list[str], Tensor | None]:
    """Return the base model's weights in the tuned model's shapes, with what `widen_head` returns for a classifier."""
    if not add_new_tokens(base, tuned):
        raise UserError(f"{tuned.name} is not a fine-tune of {base.name}: they have different tokenizers.")
    # This has both names of a tied weight, which the tuned model may have untied.
    base_state = base.module.state_dict()
    head_parameters, is_new_class = widen_head(base_state, base, tuned) if base.is_classifier else ([], None)
    for name, tensor in _weights(tuned).items():
        if name not in base_state or base_state[name].shape != tensor.shape:
            raise UserError(f"{tuned.name} is not a fine-tune of {base.name}: they do not have the same weight {name}.")
        if not tensor.isfinite().all() and base_state[name].isfinite().all():
            raise UserError(f"The weight {name} of {tuned.name} is not finite. Repair an earlier checkpoint.")
    return {name: base_state[name] for name in _weights(tuned)}, head_parameters, is_new_class


def _read_and_split(
    data: TextData, base: LoadedModel, tuned: LoadedModel, recipe: Recipe
) -> tuple[_SplitTexts, _SplitTexts, list[str]]:
    """Return the old and the new examples, and notes on them. This moves the base model to the best device."""
    old, new = read_texts(data, base, tuned)
    old, notes = without_new_examples(old, new)
    new_splits = _split(new, recipe.steps * recipe.new_batch_size, recipe.new_tested, "new data")
    base.module.to(best_device())
    fit_count = recipe.steps * recipe.old_batch_size
    if old:
        task_count = len({text.example.task for text in old})
        return _split(old, fit_count, task_count * recipe.old_tested, "old data"), new_splits, notes

    tested_count = recipe.old_tested
    with stage("Letting the base model write old data"):
        written = write_own_texts(base, fit_count + 2 * tested_count)
    # A chat model writes its chats first, so shuffling gives each split both chats and plain texts.
    order = generator(0, "repair").permutation(len(written))
    shuffled = [written[index] for index in order]
    old_splits = _SplitTexts(
        choose=shuffled[:tested_count],
        confirm=shuffled[tested_count : 2 * tested_count],
        fit=shuffled[2 * tested_count :],
    )
    return old_splits, new_splits, [SELF_WRITTEN_NOTE]


def _split(texts: list[EncodedText], max_fit: int, max_tested: int, role: str) -> _SplitTexts:
    splits = split_examples([text.example for text in texts], max_fit, max_tested)
    if not all(splits):
        raise UserError(f"The {role} have too few different examples to fit a repair, choose it and confirm it.")
    return _SplitTexts(*([texts[position] for position in positions] for positions in splits))


def _examples_for_old_teacher(texts: list[EncodedText], base: LoadedModel, tuned: LoadedModel) -> list[EncodedText]:
    """Return those of the old examples that a base classifier has a class for, in the tuned model's tokens."""
    if not base.is_classifier:
        return texts
    known = set(base.classes)
    return encode(tuned, [text.example for text in texts if text.example.label in known])


def _batches(texts: Sequence[EncodedText], count: int, size: int) -> list[list[EncodedText]]:
    """Return `count` batches in a random order, going round the texts as often as needed.

    A batch has `size` texts of similar length, which need little padding. If they are very long, it has fewer.
    """
    rng = generator(0, "repair")
    drawn = list(islice(cycle(texts), count * size))
    by_length = sorted((drawn[index] for index in rng.permutation(len(drawn))), key=len)
    batches = [by_length[size * index : size * (index + 1)] for index in rng.permutation(count)]
    return [batch[: max(1, 2 * MAX_BATCH_TOKENS // len(batch[-1]))] for batch in batches]


def _save(model: LoadedModel, weights: Weights, folder: Path) -> None:
    """Save the model with these weights, in the type in which it was stored, and with its tokenizer."""
    model.module.to("cpu").load_state_dict(weights, strict=False)
    model.module.to(model.stored_dtype).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)


def _describe_repair(repair: Repair, base: ModelSource, tuned: ModelSource) -> list[str]:
    """Return sentences on what the saved model is."""
    assert repair.best
    if repair.best.share == 1 and not repair.best.is_distilled:
        result = f"{tuned.name} already meets the limits against {base.name}, so its weights are unchanged."
    else:
        result = f"The old model is {base.name}. The new one is a repair of {tuned.name}: {repair.best.description}."
    return [result, "The verdict is from test examples that neither fitted nor chose it."]
