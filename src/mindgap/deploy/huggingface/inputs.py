"""What `compare` and `repair` both need first: two models of one kind, and the old and new data as tokens."""

from dataclasses import dataclass
from pathlib import Path

from mindgap.deploy.gate.inputs.sources import TableSource
from mindgap.deploy.huggingface.classifier import ClassifierScorer, name_labels, require_shared_classes
from mindgap.deploy.huggingface.encoding import EncodedText, encode
from mindgap.deploy.huggingface.language import LanguageScorer, match_vocabularies
from mindgap.deploy.huggingface.loading import LoadedModel, load_model
from mindgap.deploy.huggingface.scorer import Scorer
from mindgap.deploy.huggingface.sources import ModelSource
from mindgap.deploy.huggingface.texts import read_examples
from mindgap.support.errors import UserError
from mindgap.support.progress import stage


@dataclass(frozen=True)
class TextData:
    """The user's tables of old and new examples, either of which may be missing, and the heading of their labels."""

    old: TableSource | None
    new: TableSource | None
    label: str | None = None


def load_pair(base_source: ModelSource, tuned_source: ModelSource, trust: bool) -> tuple[LoadedModel, LoadedModel]:
    """Load the base and the tuned model, and raise unless they can be compared."""
    with stage("Loading the models"):
        base = load_model(base_source, trust)
        tuned = load_model(tuned_source, trust, base_source)
    if base.is_classifier != tuned.is_classifier:
        classifier, language_model = (base, tuned) if base.is_classifier else (tuned, base)
        raise UserError(f"{classifier.name} is a text classifier, but {language_model.name} is a language model.")
    if base.is_classifier:
        require_shared_classes(base, tuned)
    else:
        match_vocabularies(base, tuned)
    return base, tuned


def read_texts(data: TextData, base: LoadedModel, tuned: LoadedModel) -> tuple[list[EncodedText], list[EncodedText]]:
    """Return the old and the new examples with their tokens. Data that were not given have none.

    Old examples get the base model's tokenizer, unless they are chats and only the tuned model has a chat template.
    """
    if base.is_classifier and data.old is None:
        raise UserError("A classifier cannot write its own old data. Give labelled texts: BASE TUNED OLD_DATA.")
    if data.label and not base.is_classifier:
        raise UserError("--label names a classifier's labels, but these are language models. Leave it out.")

    def read(source: TableSource | None, role: str, readers: tuple[LoadedModel, LoadedModel]) -> list[EncodedText]:
        if source is None:
            return []
        examples = read_examples(source, role, base.is_classifier, data.label)
        if base.is_classifier:
            examples = name_labels(examples, base, tuned)
        reader, other = readers
        if any(isinstance(example.text, list) for example in examples) and not reader.tokenizer.chat_template:
            reader = other
        texts = encode(reader, examples)
        if not texts:
            raise UserError(f"No text in the {role} has more than one token, so there is nothing to predict.")
        return texts

    if isinstance(data.old, Path) and isinstance(data.new, Path) and data.old.resolve() == data.new.resolve():
        raise UserError(f"{data.old} cannot be both the old and the new data. Forgetting would not show on it.")
    return read(data.old, "old data", (base, tuned)), read(data.new, "new data", (tuned, base))


def make_scorer(base: LoadedModel, old: list[EncodedText], new: list[EncodedText], with_replies: bool = True) -> Scorer:
    """Run the base model on the test texts, and return a scorer that compares other models with it."""
    if base.is_classifier:
        return ClassifierScorer(base, old, new)
    return LanguageScorer(base, old, new, with_replies)


def without_new_examples(old: list[EncodedText], new: list[EncodedText]) -> tuple[list[EncodedText], list[str]]:
    """Return the old examples that are not among the new ones, with a note if there were others.

    A model that was fine-tuned on an old example does well on it, whatever else it has forgotten.
    """
    new_keys = {text.example.key for text in new}
    kept = [text for text in old if text.example.key not in new_keys]
    if old and not kept:
        raise UserError("Every old example is among the new data too, so forgetting would not show. Give other ones.")
    left_out = len(old) - len(kept)
    return kept, [f"{left_out:,} old examples were left out, because the new data have them too."] if left_out else []
