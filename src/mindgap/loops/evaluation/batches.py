"""The one reader of users' batches: which parts the model takes, and which are the labels."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mindgap.methods.calls import ModelBatch
from mindgap.support.errors import UserError

CHUNK_ROWS = 64
LABEL_KEYS = ("labels", "label")
FORMS = "(inputs, labels), (*inputs, labels) or a mapping with `labels`"
Source = Tensor | Sequence[Any] | Mapping[str, Any] | Iterable[Any]


class Sampled(dict[str, Tensor]):
    """A batch of text that the model wrote itself."""


def batches_of(
    source: Source, model: nn.Module, *, labelled: bool = True, rows: int = CHUNK_ROWS
) -> Iterator[ModelBatch]:
    """The batches of a DataLoader or a list; or of one tuple or mapping of tensors, cut into pieces of `rows`.

    Empty batches are left out. Unless `labelled`, inputs alone will do."""
    if not is_one_batch(source, model, labelled):
        yield from filter(len, (read_batch(batch, model, labelled=labelled) for batch in source))
        return
    yield from filter(len, read_batch(source, model, labelled=labelled).cut(rows))


def is_one_batch(source: Source, model: nn.Module, labelled: bool = True) -> bool:
    if isinstance(source, Tensor | Mapping | ModelBatch):
        return True
    if not isinstance(source, tuple | list) or not source or isinstance(source[0], tuple | list):
        return False
    if isinstance(source[0], Mapping):
        return isinstance(source[-1], Tensor)
    if not isinstance(source[0], Tensor):
        return False
    # Tensors of one kind, such as `inputs.split(64)`, are batches of bare inputs.
    alike = len({(getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in source}) == 1
    return labelled or not alike or _Signature(model).required > 1 or _ends_in_mask(source, model)


def read_batch(batch: Any, model: nn.Module, *, labelled: bool = True) -> ModelBatch:
    """`model`'s signature tells `(ids, mask, labels)` from `(inputs, labels, task_id)`."""
    if isinstance(batch, ModelBatch):
        read = batch
    elif isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        read = _named({name: value for name, value in batch.items() if name != key}, key and batch[key], model)
    elif isinstance(batch, tuple | list) and batch:
        read = _positional(batch, model, labelled)
    elif isinstance(batch, Tensor):
        read = ModelBatch((batch,), {})
    else:
        raise UserError(f"A batch is {FORMS}, not a {type(batch).__name__}.")
    if labelled and read.labels is None:
        raise UserError(f"A batch has no labels. It has to be {FORMS}.")
    if read.labels is not None and not read.labels.ndim:
        raise UserError("These are single rows, not batches. Put the data set in a DataLoader.")
    if read.labels is not None and len(read) not in (counts := [len(own) for own in read.tensors() or read.args]):
        raise UserError(f"There are {counts[0]} inputs but {len(read)} labels.")
    if isinstance(batch, ModelBatch):
        return read
    return replace(read, sampled=isinstance(batch, Sampled), whole=_may_share_images(read))


def _may_share_images(batch: ModelBatch) -> bool:
    """Texts may have as many images as there are rows, and yet not one each. Cutting a long batch is safe all the
    same: a piece either has its own images, or too many or too few, which the model refuses."""
    tensors = batch.tensors()
    has_tokens = any(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in tensors)
    return has_tokens and any(tensor.ndim > 3 for tensor in tensors) and len(batch) <= CHUNK_ROWS


def takes_labels(model: nn.Module) -> bool:
    return "labels" in _Signature(model).names


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper and the data-parallel ones."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


class _Signature:
    def __init__(self, model: nn.Module) -> None:
        model = unwrapped(model)
        model = getattr(model, "get_base_model", lambda: model)()  # peft's wrapper hands everything on
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # a traced module
            parameters = [inspect.Parameter("inputs", inspect.Parameter.POSITIONAL_ONLY)]
        self.names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # A parameter that defaults to a flag or a number takes no tensor.
        by_place = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None)]
        self.required = sum(p.default is p.empty for p in by_place)
        self.takes_several = len(by_place) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def _named(inputs: Mapping[str, Any], labels: Any, model: nn.Module) -> ModelBatch:
    signature, labels = _Signature(model), _as_labels(labels)
    given = {name: value for name, value in inputs.items() if isinstance(value, Tensor) or name in signature.names}
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(given)):
        raise UserError(f"A batch with the keys {list(inputs)} holds no tensor for the model. Collate it first.")
    unknown = [name for name in given if name not in signature.names]
    if unknown and len(given) == 1 and ({*signature.names} - {"labels"} or not signature.any_name):
        return ModelBatch(tuple(given.values()), {}, labels)
    if unknown and not signature.any_name:
        raise UserError(
            f"A batch has the keys {unknown}, but the model takes {signature.names}. "
            "Rename or remove them; the labels go under `labels`."
        )
    return ModelBatch((), given, labels)


def _positional(items: Sequence[Any], model: nn.Module, labelled: bool) -> ModelBatch:
    signature = _Signature(model)
    if isinstance(items[0], Mapping) and len(items) <= 2:
        labels = items[1] if len(items) == 2 else None
        if signature.required == 1 and signature.names[:1] and signature.names[0] not in items[0]:
            return ModelBatch((dict(items[0]),), {}, _as_labels(labels))
        return _named(items[0], labels, model)
    if not labelled and len(items) == 2 and _ends_in_mask(items, model):
        raise UserError(
            "The second of a batch's two tensors could be an attention mask or labels. "
            "Give a mapping, such as {'input_ids': ..., 'attention_mask': ...}."
        )
    count = _input_count(items, signature)
    if labelled and any(isinstance(item, Tensor) for item in items[count + 1 :]):
        raise _unclear(items)
    inputs, labels = tuple(items[:count]), _as_labels(items[count]) if count < len(items) else None
    if _ends_in_mask(inputs, model):
        return ModelBatch(inputs[:-1], {"attention_mask": inputs[-1]}, labels)  # GPT-2's second parameter is a cache
    return ModelBatch(inputs, {}, labels)


def _input_count(items: Sequence[Any], signature: _Signature) -> int:
    if len(items) <= 2 or not signature.takes_several:
        return max(1, signature.required)
    if signature.required > 1:
        return max(signature.required, len(items) - 1)
    if not isinstance(items[-1], Tensor):
        return 1
    second = items[1]
    if not (isinstance(second, Tensor) and second.numel() == len(second) and (second == second.long()).all()):
        return len(items) - 1
    return 1


def _unclear(items: Sequence[Any]) -> UserError:
    return UserError(
        f"A batch has {len(items)} items, and it is not clear which are the labels and which the model takes. "
        "Leave out the others, or give a mapping with `labels`."
    )


def _ends_in_mask(items: Sequence[Any], model: nn.Module) -> bool:
    first, last = items[0], items[-1]
    if len(items) < 2 or not (isinstance(first, Tensor) and isinstance(last, Tensor)) or first.shape != last.shape:
        return False
    return "attention_mask" in _Signature(model).names and bool(((last == 0) | (last == 1)).all())


def _as_labels(labels: Any) -> Tensor | None:
    """Class names and the like are no labels."""
    try:
        return None if labels is None else torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        return None
