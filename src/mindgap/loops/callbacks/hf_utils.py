"""Asking a Hugging Face trainer how it prepares rows, and how much weight it gives their loss."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mindgap.loops.distributed import from_first, process_count
from mindgap.loops.evaluation.batches import Source
from mindgap.methods.calls import eager_eval_mode
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone


def as_batches(trainer: Any, source: Any, size: int) -> Source:
    """A data set of rows goes through what the trainer's own go through. Batches stay as they are."""
    if not _holds_rows(source):
        return source
    with leaving_randomness_alone():
        try:
            rows = list(source) if isinstance(source, IterableDataset) else source
            if hasattr(trainer, "_prepare_dataset") and not getattr(trainer, "_skip_prepare_dataset", False):
                rows = _tokenized(trainer, rows)
            own = trainer.get_test_dataloader(rows)  # which has only this process's share
            # Without padding, a batch is one long row, and not every model keeps its texts apart in eval mode.
            loader = DataLoader(
                own.dataset, 1 if getattr(trainer, "padding_free", False) else size, collate_fn=own.collate_fn
            )
            next(iter(loader), None)
        except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise UserError(
                f"The trainer cannot batch these rows ({error!r}). Give them the form of its own."
            ) from error
    return loader


def _tokenized(trainer: Any, rows: Any) -> Any:
    """By trl's SFTTrainer, but neither packed nor shuffled."""
    import datasets

    args = copy(trainer.args)
    args.shuffle_dataset = False
    if not isinstance(rows, datasets.Dataset):
        listed = (rows[place] for place in range(len(rows)))
        rows = datasets.Dataset.from_list(
            [{args.dataset_text_field: own} if isinstance(own, str) else own for own in listed]
        )
    # The function is for the training rows' columns, and rows of another task may be plain texts or chats already.
    ready = {args.dataset_text_field, "messages", "input_ids"}
    formatting = (
        None if set(rows.column_names) <= ready and not _can_format(trainer, rows) else trainer._formatting_func
    )
    return trainer._prepare_dataset(rows, trainer.processing_class, args, False, formatting, "watched")


def _can_format(trainer: Any, rows: Any) -> bool:
    with suppress(KeyError, TypeError):
        return bool(trainer._formatting_func(rows[0]))
    return False


def _holds_rows(source: Any) -> bool:
    if isinstance(source, DataLoader | Mapping):
        return False
    if isinstance(source, Dataset) or hasattr(source, "column_names"):
        return True
    with suppress(TypeError, IndexError):
        if isinstance(first := source[0], Mapping) and isinstance(source[-1], Mapping):
            labels = next((first[key] for key in ("labels", "label", "label_ids") if key in first), 0)
            return np.ndim(first["input_ids"]) == 1 if "input_ids" in first else np.ndim(labels) == 0
        return isinstance(first, str)
    return False


def weight_of_new_rows(trainer: Any, loader: DataLoader) -> Callable[[int], float]:
    """By the number of batches in an update: the multiple of their mean loss that its gradient is of.

    The trainer leaves dividing to any model or `compute_loss` that might do it, and many do not."""
    if trainer.args.gradient_accumulation_steps == 1 and process_count() == 1:
        return lambda _: 1.0
    asked = copy(trainer)
    if hasattr(trainer, "_metrics"):  # trl's running means
        asked._metrics = deepcopy(trainer._metrics)
    with leaving_randomness_alone():
        batch = from_first(dict(next(iter(DataLoader(loader.dataset, 2, collate_fn=loader.collate_fn)))))
    items = trainer._get_num_items_in_batch([batch], trainer.args.device)

    def loss(count: Any) -> float:
        with eager_eval_mode(trainer.model):
            return float(
                asked.compute_loss(trainer.model, asked._prepare_inputs(dict(batch)), num_items_in_batch=count)
            )

    scale, divides = 1.0, False
    if items is not None and (one := loss(items)):
        divides = loss(2 * items) / one < 0.75
        with suppress(TypeError, ZeroDivisionError):  # a `compute_loss_func` may insist on the number
            if (count := process_count()) > 1:  # by how it treats the other processes, and not by how it counts tokens
                scale = count ** round(math.log(abs(one / loss(None)), count))
    left_to_loss = getattr(trainer, "loss_is_scaled_for_ga", None)
    if left_to_loss is None:
        left_to_loss = (
            trainer.model_accepts_loss_kwargs and items is not None
        ) or trainer.compute_loss_func is not None
    return lambda batches: scale * (1 if divides else batches) / (1 if left_to_loss else batches)
