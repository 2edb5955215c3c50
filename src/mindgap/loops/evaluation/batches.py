"""Reading a user's batches: which items go to the model, and which are the labels.

The Watcher, the Stabilizer and LPR all read batches here, so they accept the same forms.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mindgap.methods.calls import ModelBatch
from mindgap.support.errors import UserError

DEFAULT_CHUNK_SIZE = 64  # examples
LABEL_KEYS = ("labels", "label")
BATCH_FORMS = "(inputs, labels), (*inputs, labels) or a mapping with `labels`"

# A test set or a memory: one batch of any length, a list of batches, or a DataLoader.
BatchSource = Tensor | Sequence[Any] | Mapping[str, Any] | Iterable[Any]


class SampledBatch(dict[str, Tensor]):
    """A batch of text that the model generated itself. It is replayed with distillation only."""


def read_batches(
    source: BatchSource, model: nn.Module, *, require_labels: bool = True, chunk_size: int = DEFAULT_CHUNK_SIZE
) -> Iterator[ModelBatch]:
    """Yield the non-empty batches of `source`, each split into the model's inputs and the labels.

    A source that is one large batch is cut into chunks of `chunk_size` examples. Any other keeps its own batches.
    """
    if is_one_batch(source, model, require_labels):
        batches = read_batch(source, model, require_labels=require_labels).split_into_chunks(chunk_size)
    else:
        batches = (read_batch(batch, model, require_labels=require_labels) for batch in source)
    yield from filter(len, batches)


def is_one_batch(source: BatchSource, model: nn.Module, require_labels: bool = True) -> bool:
    """Return whether `source` is a single batch, such as `(inputs, labels)`, rather than a collection of batches."""
    if isinstance(source, Tensor | Mapping | ModelBatch):
        return True
    if not isinstance(source, tuple | list) or not source or isinstance(source[0], tuple | list):
        return False
    if isinstance(source[0], Mapping):
        return isinstance(source[-1], Tensor)  # (named inputs, labels)
    if not isinstance(source[0], Tensor):
        return False
    if require_labels:
        return True
    # Tensors of one kind, such as `inputs.split(64)`, are batches of bare inputs, unless the model takes several.
    kinds = {(getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in source}
    return len(kinds) > 1 or _ForwardSignature(model).required_count > 1 or _ends_in_attention_mask(source, model)


def read_batch(batch: Any, model: nn.Module, *, require_labels: bool = True) -> ModelBatch:
    """Split one of a user's batches into the model's arguments and the labels, or raise if that is ambiguous.

    The signature of the model's `forward` tells `(ids, mask, labels)` from `(inputs, labels, task_id)`.
    """
    if isinstance(batch, ModelBatch):
        _check_labels(batch, require_labels)
        return batch

    if isinstance(batch, Mapping):
        label_key = next((key for key in LABEL_KEYS if key in batch), None)
        inputs = {name: value for name, value in batch.items() if name != label_key}
        parsed = _read_named_inputs(inputs, batch[label_key] if label_key else None, model)
    elif isinstance(batch, tuple | list) and batch:
        parsed = _read_positional_items(batch, model, require_labels)
    elif isinstance(batch, Tensor):
        parsed = ModelBatch((batch,), {})
    else:
        raise UserError(f"A batch has to be {BATCH_FORMS}, not a {type(batch).__name__}.")
    _check_labels(parsed, require_labels)
    return replace(parsed, is_generated=isinstance(batch, SampledBatch), keep_whole=_may_share_images(parsed))


def takes_labels(model: nn.Module) -> bool:
    """Return whether the model's `forward` has a `labels` parameter, as the models of transformers do."""
    return "labels" in _ForwardSignature(model).keyword_names


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of torch.compile, DataParallel and DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    uncompiled = model._modules.get("_orig_mod")
    return model if uncompiled is None else unwrap_model(uncompiled)


class _ForwardSignature:
    """What a model's `forward` accepts.

    Attributes:
        keyword_names: The parameters that can be passed by name.
        takes_any_keyword: Whether it has `**kwargs`.
        required_count: The number of positional parameters without a default.
        takes_several_tensors: Whether more than one tensor can be passed by position.
    """

    def __init__(self, model: nn.Module) -> None:
        model = unwrap_model(model)
        model = getattr(model, "get_base_model", lambda: model)()  # peft's wrapper passes all arguments on
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # a traced module has no signature
            parameters = [inspect.Parameter("inputs", inspect.Parameter.POSITIONAL_ONLY)]
        self.keyword_names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # A parameter that defaults to a flag or a number takes no tensor.
        for_tensors = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None)]
        self.required_count = sum(p.default is p.empty for p in for_tensors)
        self.takes_several_tensors = len(for_tensors) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def _check_labels(batch: ModelBatch, require_labels: bool) -> None:
    """Raise if required labels are missing, or if there is not one entry of the labels for each input."""
    if batch.labels is None:
        if require_labels:
            raise UserError(f"A batch has no labels. It has to be {BATCH_FORMS}.")
        return
    if not batch.labels.ndim:
        raise UserError("These are single examples, not batches. Put the data set in a DataLoader.")
    input_lengths = [len(inputs) for inputs in batch.tensors() or batch.args]
    if len(batch) not in input_lengths:
        raise UserError(f"There are {input_lengths[0]} inputs but {len(batch)} labels.")


def _may_share_images(batch: ModelBatch) -> bool:
    """Return whether this is a short batch of texts and images, which should not be taken apart.

    Such a batch may have as many images as texts, and yet not one image for each text. Cutting a long batch is safe
    all the same: a chunk either has its own images, or it has too many or too few, which the model refuses.
    """
    tensors = batch.tensors()
    has_tokens = any(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in tensors)
    has_images = any(tensor.ndim > 3 for tensor in tensors)
    return has_tokens and has_images and len(batch) <= DEFAULT_CHUNK_SIZE


def _read_named_inputs(inputs: Mapping[str, Any], labels: Any, model: nn.Module) -> ModelBatch:
    """Build a batch that passes `inputs` by name. Entries that are neither tensors nor parameters are left out."""
    signature = _ForwardSignature(model)
    labels = _as_label_tensor(labels)
    kwargs = {
        name: value for name, value in inputs.items() if isinstance(value, Tensor) or name in signature.keyword_names
    }
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(kwargs)):
        raise UserError(f"A batch with the keys {list(inputs)} holds no tensor for the model. Collate it first.")

    unknown_names = [name for name in kwargs if name not in signature.keyword_names]
    takes_only_any_keyword = signature.takes_any_keyword and set(signature.keyword_names) <= {"labels"}
    if unknown_names and len(kwargs) == 1 and not takes_only_any_keyword:
        # A lone input goes in by position, whatever the batch calls it.
        return ModelBatch(tuple(kwargs.values()), {}, labels)
    if unknown_names and not signature.takes_any_keyword:
        raise UserError(
            f"A batch has the keys {unknown_names}, but the model takes {signature.keyword_names}. "
            "Rename or remove them. The labels go under `labels`."
        )
    return ModelBatch((), kwargs, labels)


def _read_positional_items(items: Sequence[Any], model: nn.Module, require_labels: bool) -> ModelBatch:
    """Build a batch from a tuple or list whose leading items are inputs, and whose next item is the labels."""
    signature = _ForwardSignature(model)
    if isinstance(items[0], Mapping) and len(items) <= 2:
        labels = items[1] if len(items) == 2 else None
        names = signature.keyword_names
        takes_the_mapping_itself = signature.required_count == 1 and names and names[0] not in items[0]
        if takes_the_mapping_itself:
            return ModelBatch((dict(items[0]),), {}, _as_label_tensor(labels))
        return _read_named_inputs(items[0], labels, model)
    if not require_labels and len(items) == 2 and _ends_in_attention_mask(items, model):
        raise UserError(
            "The second of a batch's two tensors could be an attention mask or labels. "
            "Give a mapping, such as {'input_ids': ..., 'attention_mask': ...}."
        )

    input_count = _count_inputs(items, signature)
    if require_labels and any(isinstance(item, Tensor) for item in items[input_count + 1 :]):
        raise UserError(
            f"A batch has {len(items)} items, and it is not clear which are the labels and which the model takes. "
            "Leave out the others, or give a mapping with `labels`."
        )
    inputs = tuple(items[:input_count])
    labels = _as_label_tensor(items[input_count]) if input_count < len(items) else None
    if _ends_in_attention_mask(inputs, model):
        # The mask goes in by name, because GPT-2's second parameter is a cache.
        return ModelBatch(inputs[:-1], {"attention_mask": inputs[-1]}, labels)
    return ModelBatch(inputs, {}, labels)


def _count_inputs(items: Sequence[Any], signature: _ForwardSignature) -> int:
    """Return how many of a batch's leading items are inputs of the model."""
    if len(items) <= 2 or not signature.takes_several_tensors:
        return max(1, signature.required_count)
    if signature.required_count > 1:
        return max(signature.required_count, len(items) - 1)
    # The model needs one input and accepts more, so the items themselves have to tell.
    if not isinstance(items[-1], Tensor) or _could_be_class_labels(items[1]):
        return 1
    return len(items) - 1


def _could_be_class_labels(item: Any) -> bool:
    """Return whether `item` is a tensor with one whole number for each example."""
    return isinstance(item, Tensor) and item.numel() == len(item) and bool((item == item.long()).all())


def _ends_in_attention_mask(items: Sequence[Any], model: nn.Module) -> bool:
    """Return whether the model takes an attention mask, and the last item is 0s and 1s in the shape of the first."""
    first = items[0]
    last = items[-1]
    if len(items) < 2 or not (isinstance(first, Tensor) and isinstance(last, Tensor)) or first.shape != last.shape:
        return False
    return "attention_mask" in _ForwardSignature(model).keyword_names and bool(((last == 0) | (last == 1)).all())


def _as_label_tensor(labels: Any) -> Tensor | None:
    """Return the labels as a tensor, or None if they are missing or not numbers, as class names are."""
    try:
        return None if labels is None else torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        return None
