"""Loading a Hugging Face model with its tokenizer, after merging any peft adapter into it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError

from mindgap.deploy.huggingface.sources import (
    CONFIG_FILE,
    ModelSource,
    has_full_weights,
    is_checkpoint,
    is_model_folder,
)
from mindgap.models.invariants import equal_up_to_rounding
from mindgap.models.libraries import block_downloads_if_offline
from mindgap.support.console import format_list
from mindgap.support.errors import UserError
from mindgap.support.process import offline

try:
    import peft
    import transformers
    from transformers.utils import cached_file, find_adapter_config_file
except ImportError as error:
    raise UserError(
        f"Hugging Face models need the package {error.name}. Install it with: pip install 'mindgap[transformers]'"
    ) from error

MAX_ERROR_CHARACTERS = 300
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class LoadedModel:
    """A causal language model or a text classifier, in float32, in eval mode and on the CPU.

    Attributes:
        name: The model's name on pages.
        module: The model of transformers.
        tokenizer: Its tokenizer.
        stored_dtype: The type in which its weights are stored.
        is_classifier: Whether it is a text classifier.
        notes: Remarks on how it was loaded.
    """

    name: str
    module: Any
    tokenizer: Any
    stored_dtype: torch.dtype
    is_classifier: bool
    notes: Sequence[str] = ()

    @property
    def classes(self) -> list[str]:
        """A classifier's class names, in the order of its logits."""
        config = self.module.config
        return [str(config.id2label[index]) for index in range(config.num_labels)]


def load_model(source: ModelSource, trust: bool, base: ModelSource | None = None) -> LoadedModel:
    """Load a model or an adapter.

    Args:
        source: Where the model is.
        trust: Whether to run code that comes with the model.
        base: The model that this one is compared with. It provides the tokenizer if this one has none, and the weights
            under an adapter whose own base model cannot be found.
    """
    location = source.location
    if isinstance(location, Path) and not is_model_folder(location):
        raise UserError(f"{location} holds no model. If the Trainer was stopped while it saved this, remove it.")
    with _loading(location):
        notes = []
        places = [location]  # where the tokenizer and the names of the classes may be
        if isinstance(location, Path) and is_checkpoint(location):
            places.append(location.parent)
        if find_adapter_config_file(str(location)):
            if isinstance(location, Path) and has_full_weights(location):
                raise UserError(f"{location} holds both a whole model and an adapter. Put each in a folder of its own.")
            adapter = peft.PeftConfig.from_pretrained(str(location))
            foundation = _find_foundation(location, adapter, base)
            if foundation != adapter.base_model_name_or_path:
                notes.append(f"{source.name} is an adapter whose base model was not found, so the old model stands in.")
            module, stored_dtype = _load_adapter(places, adapter, foundation, trust, base)
            places.append(foundation)
        else:
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=trust)
            stored_dtype = config.dtype
            module = _load_weights(location, config, _is_classifier(config, location), trust)
        tokenizer = _load_tokenizer([*places, base.location] if base else places, trust)

    is_classifier = type(module).__name__.endswith("ForSequenceClassification")
    if is_classifier:
        _prepare_classifier(module, tokenizer, location)
    return LoadedModel(source.name, module.eval(), tokenizer, stored_dtype or torch.float32, is_classifier, notes)


def add_new_tokens(base: LoadedModel, tuned: LoadedModel) -> bool:
    """Give the base model any tokens that were added for the tuned one. Return False if they differ in other tokens."""
    if not base.tokenizer.get_vocab().items() <= tuned.tokenizer.get_vocab().items():
        return False
    size = len(tuned.module.get_input_embeddings().weight)
    if size != len(base.module.get_input_embeddings().weight):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            base.module.resize_token_embeddings(size)  # A new token starts as the mean of the others.
    return True


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the progress bars and the warnings of transformers. mindgap reports what matters by itself."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(location: Path | str) -> Iterator[None]:
    """Obey MINDGAP_OFFLINE inside the block, and turn the libraries' errors into messages that name the model."""
    try:
        with block_downloads_if_offline():
            yield
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:MAX_ERROR_CHARACTERS]
        if "trust_remote_code" in str(error):
            raise UserError(f"{location} comes with its own code. If you trust it, add --trust.") from error
        if isinstance(location, str) and isinstance(error, OSError):
            reason = "MINDGAP_OFFLINE is set, and it is not cached." if offline() else reason
            raise UserError(f"{location} does not exist here, and cannot be fetched from the Hub: {reason}") from error
        raise UserError(f"{location} cannot be loaded: {reason}") from error


def _is_classifier(config: Any, location: Path | str) -> bool:
    """Return True for a text classifier and False for a causal language model. Raise for any other model."""
    architecture = (config.architectures or ["model without a head"])[0]
    if architecture.endswith("ForSequenceClassification"):
        return True
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) and not config.is_encoder_decoder:
        return False
    raise UserError(
        f"{location} is a {architecture}, and neither a causal language model nor a text classifier. Write the "
        "predictions of both models to tables, and compare those."
    )


def _load_weights(
    location: Path | str, config: Any, is_classifier: bool, trust: bool, replaced_modules: tuple[str, ...] = ()
) -> Any:
    """Load a whole model, and raise if any weight would be left random outside of the `replaced_modules`."""
    if getattr(config, "quantization_config", None):
        raise UserError(f"{location} is quantized. Give the model with its full weights.")
    auto_class = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    module, report = auto_class.from_pretrained(
        location,
        config=config,
        dtype=torch.float32,
        trust_remote_code=trust,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    not_loaded = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    # peft matches the end of a module's name, so that "classifier" also stands for DistilBERT's "pre_classifier".
    random = [key for key in not_loaded if not any(name.endswith(replaced_modules) for name in key.split(".")[:-1])]
    if random:
        raise UserError(f"{location} has no trained weights of the right shape for {format_list(random)}.")
    return module


def _find_foundation(location: Path | str, adapter: Any, base: ModelSource | None) -> Path | str:
    """Return the model that an adapter was trained on: the one that it names, or else a `base` of the same name."""
    named = adapter.base_model_name_or_path
    if named and _has_file(named, CONFIG_FILE):
        return named
    has_same_name = base and PureWindowsPath(named or base.name).name.lower() == Path(base.name).name.lower()
    if base and has_same_name and not find_adapter_config_file(str(base.location)):
        return base.location
    raise UserError(
        f"{location} is an adapter for the model {named}, which cannot be found. Correct base_model_name_or_path in "
        "its adapter_config.json."
    )


def _load_adapter(
    places: list[Path | str], adapter: Any, foundation: Path | str, trust: bool, base: ModelSource | None
) -> tuple[Any, torch.dtype | None]:
    """Return the `foundation` with an adapter merged into its weights, and the type in which those are stored.

    The adapter is in the first of the `places`, and the names of its classes may be in any.
    """
    location = places[0]
    if adapter.is_prompt_learning:
        raise UserError(f"{location} is a learned prompt. Only adapters that can be merged, such as LoRA, will do.")
    config = transformers.AutoConfig.from_pretrained(foundation, trust_remote_code=trust)
    stored_dtype = config.dtype
    is_classifier = adapter.task_type == "SEQ_CLS" or _is_classifier(config, foundation)
    if is_classifier:  # An adapter does not store the names of its classes.
        candidates = [*places, foundation, *([base.location] if base else [])]
        for place in [place for place in candidates if _has_file(place, CONFIG_FILE)]:
            named = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust)
            if place in places or "ForSequenceClassification" in str(named.architectures):
                config.id2label = named.id2label
                config.label2id = named.label2id
                break
    module = _load_weights(foundation, config, is_classifier, trust, tuple(adapter.modules_to_save or ()))

    _fit_vocabulary_to_adapter(module, location)
    try:
        with_adapter = peft.PeftModel.from_pretrained(module, str(location), config=adapter, torch_device="cpu")
    except RuntimeError as error:
        if is_classifier and "size mismatch" in str(error):
            raise UserError(
                f"{location} has other classes than its base model, and an adapter does not store their names. Save "
                "them beside it, with model.config.save_pretrained(folder)."
            ) from error
        raise
    return _merge(with_adapter.eval(), location), stored_dtype


@torch.no_grad()
def _merge(with_adapter: Any, location: Path | str) -> Any:
    """Return the model with its adapter merged into its weights, and raise if that changes its outputs."""
    sample = torch.arange(4, 12)[None]
    expected = with_adapter(input_ids=sample).logits
    # An adapter on the embedding must not be merged into a head that is tied to it, nor the other way round.
    seen = set()
    for layer in with_adapter.modules():
        if isinstance(weight := layer._parameters.get("weight"), torch.nn.Parameter):
            if weight in seen:
                layer.weight = torch.nn.Parameter(weight.clone())
            seen.add(weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns about the tied weights, which are separate by now.
        module = with_adapter.merge_and_unload()

    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if head is not None and getattr(module.config, "tie_word_embeddings", False):
        if torch.equal(embedding.weight, head.weight):
            head.weight = embedding.weight
        else:
            module.config.tie_word_embeddings = False
            module.all_tied_weights_keys = {}
    if not equal_up_to_rounding(module(input_ids=sample).logits, expected, module):
        raise UserError(f"{location} is an adapter that cannot be merged into its base model's weights.")
    return module


def _fit_vocabulary_to_adapter(module: Any, location: Path | str) -> None:
    """Resize the embeddings if tokens were added for the adapter, which then stores the whole embedding."""
    embedding = module.get_input_embeddings()
    embedding_name = next(name for name, layer in module.named_modules() if layer is embedding)
    for key, weight in peft.load_peft_weights(str(location), device="cpu").items():
        if f"{embedding_name}." in key and "lora_" not in key and key.endswith("weight"):
            module.resize_token_embeddings(len(weight), mean_resizing=False)
            return


def _load_tokenizer(places: list[Path | str], trust: bool) -> Any:
    """Load the tokenizer from the first place that has one. transformers would make up an empty one for any other."""
    for place in places:
        if any(_has_file(place, name) for name in _TOKENIZER_FILES):
            return transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=trust)
    raise UserError(f"{places[0]} has no tokenizer. Save it there, with tokenizer.save_pretrained(folder).")


def _has_file(location: Path | str, name: str) -> bool:
    """Return whether a folder, or a model on the Hub, has a file."""
    try:
        return cached_file(location, name) is not None
    except (OSError, ValueError):
        return False


def _prepare_classifier(module: Any, tokenizer: Any, location: Path | str) -> None:
    """Raise unless the model predicts one class for each text, and give it a token to pad with if it has none."""
    config = module.config
    if config.num_labels < 2 or config.problem_type in ("regression", "multi_label_classification"):
        raise UserError(
            f"{location} predicts a number or several labels. Write the predictions of both models to tables, and "
            "compare those."
        )
    if config.pad_token_id is None:  # A decoder needs it to find the last token of a text.
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
