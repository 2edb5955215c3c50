"""Recognising a Hugging Face model's folder, its name on the Hub, and a Trainer's output folder. No torch is needed."""

import re
from dataclasses import dataclass
from pathlib import Path

from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# A missing file with one of these suffixes is a mistyped path, and must not be looked up on the Hub.
_FILE_SUFFIXES = r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|pq|pth?|pt2|ckpt|bin|safetensors|onnx|npz)$"


@dataclass(frozen=True)
class ModelSource:
    """Where one model is loaded from.

    Attributes:
        location: A folder, or a name on the Hub.
        step: For a Trainer's checkpoint, the step at which it was saved.
    """

    location: Path | str
    step: int | None = None

    @property
    def name(self) -> str:
        """The model's name on pages that others will read, which has none of the user's parent folders."""
        return self.location.name if isinstance(self.location, Path) else self.location


def is_model_folder(path: Path) -> bool:
    """Return whether `save_pretrained` has written a model or an adapter to this folder."""
    return (path / CONFIG_FILE).is_file() or (path / ADAPTER_CONFIG_FILE).is_file()


def has_full_weights(folder: Path) -> bool:
    """Return whether a folder has the weights of a whole model, in one file or in several."""
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def is_checkpoint(path: Path) -> bool:
    """Return whether this is a folder with the name that a Trainer gives to a checkpoint."""
    return bool(re.fullmatch(r"checkpoint-\d+", path.name)) and path.is_dir()


def find_models(source: object) -> list[ModelSource]:
    """Return the Hugging Face models that one of the user's arguments names, which may be none.

    A Trainer's output folder gives its checkpoints in the order of their steps, and then any model in the folder
    itself. A text that could be a name on the Hub is taken for one, unless it starts with a path that exists.
    """
    if not isinstance(source, str | Path):
        return []
    path = absolute_path(source)
    if path.is_dir():
        folders = filter(is_checkpoint, path.iterdir())
        checkpoints = [ModelSource(folder, int(folder.name.removeprefix("checkpoint-"))) for folder in folders]
        checkpoints.sort(key=lambda checkpoint: checkpoint.step or 0)
        # Beside checkpoints, a config without weights only names their classes.
        has_weights = has_full_weights(path) or (path / ADAPTER_CONFIG_FILE).is_file()
        has_own_model = is_model_folder(path) and (has_weights or not checkpoints)
        return [*checkpoints, ModelSource(path)] if has_own_model else checkpoints
    if isinstance(source, str) and not path.exists() and _looks_like_hub_name(source):
        return [ModelSource(source)]
    return []


def _looks_like_hub_name(text: str) -> bool:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text) or re.search(_FILE_SUFFIXES, text, re.IGNORECASE):
        return False
    owner, separator, _ = text.partition("/")
    return not (separator and absolute_path(owner).is_dir())


def find_compared_models(old: object, new: object) -> tuple[ModelSource, list[ModelSource]] | None:
    """Return the base model and the tuned ones, or None if the two arguments are not both Hugging Face models.

    Raises:
        UserError: If only one of them is a folder with such a model.
    """
    bases, tuned = find_models(old), find_models(new)
    if bases and tuned:
        return bases[-1], tuned
    found, other = (bases, new) if bases else (tuned, old)
    if found and isinstance(found[0].location, Path):
        if isinstance(other, str | Path) and not absolute_path(other).exists():
            raise UserError(f"{absolute_path(other)} does not exist.")
        raise UserError(
            f"{old if bases else new} holds a Hugging Face model, so the other model has to be one too: a name on the "
            "Hub, or a folder that save_pretrained wrote."
        )
    return None


def require_last_model(source: str | Path) -> ModelSource:
    """Return the model that an argument names. Of a Trainer's output folder, that is its final model if it has one."""
    models = find_models(source)
    if not models:
        path = absolute_path(source)
        raise UserError(f"{path} holds no Hugging Face model." if path.exists() else f"{path} does not exist.")
    if len(models) > 1:
        notice(f"{source} holds {len(models)} models. This uses the one in {models[-1].location}.")
    return models[-1]
