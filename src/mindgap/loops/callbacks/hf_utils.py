"""Everything that mindgap needs from transformers and trl beyond their documented interfaces.

Check this file when either library changes. Each function says why it needs what it uses:

| Library      | Private or undocumented                   | Used in                                      |
|--------------|-------------------------------------------|----------------------------------------------|
| transformers | The local variables of `Trainer`'s loop   | `find_calling_trainer`                       |
| transformers | `callback_handler.callbacks`              | `callbacks_of_type`, `move_callbacks_to_end` |
| transformers | `is_deepspeed_enabled`                    | `uses_deepspeed`                             |
| transformers | `current_gradient_accumulation_steps`     | `batches_in_current_update`                  |
| transformers | `_get_output_dir`, `_trial`               | `checkpoint_folder`                          |
| transformers | `_prepare_inputs`                         | `_make_loss_probe`                           |
| transformers | `model_accepts_loss_kwargs`               | `_trainer_divides_loss`                      |
| trl          | `_metrics`                                | `_make_loss_probe`                           |
| trl          | The collator's `padding_free`             | `_padding_collator`                          |
| trl          | `_prepare_dataset`                        | `_tokenize_like_trainer`                     |
| trl          | `_skip_prepare_dataset`                   | `_tokenize_like_trainer`                     |
| trl          | `_formatting_func`                        | `_tokenize_like_trainer`                     |
"""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mindgap.loops.distributed import broadcast_from_first, process_count
from mindgap.loops.evaluation.batches import BatchSource
from mindgap.loops.generation import unwrap_tokenizer
from mindgap.methods.calls import IGNORED_LABEL, eager_eval_mode
from mindgap.support.errors import UserError
from mindgap.training.random_state import preserve_random_state

PROBE_BATCH_SIZE = 2
HALVED_LOSS_RATIO = 0.75  # midway between a loss that has halved and one that has not changed


def find_calling_trainer() -> tuple[Any, str | None]:
    """Return the Trainer that is calling a callback, and the checkpoint that it resumes from, or None for that.

    A Trainer passes neither to its callbacks, and none of the objects that it does pass refers to it. So both are read
    from the nearest frame on the call stack that belongs to one of its methods.
    """
    from transformers import Trainer

    for frame, _ in walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer):
            return owner, frame.f_locals.get("resume_from_checkpoint")
    raise UserError("A TrainerWatcher is a callback of transformers' Trainer. In another loop, use a Watcher.")


def callbacks_of_type(trainer: Any, callback_type: type) -> list[Any]:
    """Return the trainer's callbacks of this type, in order. The Trainer has no method that lists its callbacks."""
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, callback_type)]


def move_callbacks_to_end(trainer: Any, callback_type: type) -> None:
    """Make the callbacks of this type run after all others, from the next event on.

    `remove_callback` and `add_callback` would change the list that the trainer is iterating over, so it is replaced.
    """
    handler = trainer.callback_handler
    handler.callbacks = sorted(handler.callbacks, key=lambda callback: isinstance(callback, callback_type))


def uses_deepspeed(trainer: Any) -> bool:
    """Return whether DeepSpeed is on. `args.deepspeed` would miss it where accelerate's config turns it on."""
    return trainer.is_deepspeed_enabled


def batches_in_current_update(trainer: Any) -> int:
    """Return how many batches this update accumulates. At an epoch's end, that can be fewer than `args` says."""
    return trainer.current_gradient_accumulation_steps


def checkpoint_folder(trainer: Any, step: int) -> Path:
    """Return the folder of the trainer's checkpoint at this step, which `on_save` is not told.

    In a hyperparameter search, each trial has its own subfolder, whose name only a private method knows.
    """
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

    output_dir = trainer.args.output_dir
    if trainer.state.is_hyper_param_search:
        output_dir = trainer._get_output_dir(trainer._trial)
    return Path(output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{step}"


def log_separately(trainer: Any, values: dict[str, float]) -> None:
    """Log the values as an entry of their own, without disturbing what the trainer logs itself."""
    from transformers import Trainer

    was_due = trainer.control.should_log  # logging clears this flag, and the trainer's own entry would be lost
    # A subclass's `log`, such as trl's, would move its running means from its own next entry into this one.
    Trainer.log(trainer, values)
    trainer.control.should_log = was_due


def batch_like_trainer(trainer: Any, source: Any, batch_size: int) -> BatchSource:
    """Return a loader that tokenizes and collates a data set as the trainer does its own. Batches stay as they are."""
    if not _holds_single_examples(source):
        return source
    with preserve_random_state():
        examples = list(source) if isinstance(source, IterableDataset) else source
        if _trains_without_labels(trainer):
            return _batch_plain_texts(trainer, examples, batch_size)
        try:
            trainer_loader = trainer.get_test_dataloader(_tokenize_like_trainer(trainer, examples))
            # The trainer's loader gives only this process's share, and a Watcher needs all the examples.
            loader = DataLoader(
                trainer_loader.dataset, batch_size, collate_fn=_padding_collator(trainer, trainer_loader)
            )
            next(iter(loader), None)  # so that examples which cannot be collated fail here
        except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise UserError(
                f"The trainer cannot batch these examples ({error!r}). Give them in the form of its training data."
            ) from error
    return loader


def _padding_collator(trainer: Any, loader: DataLoader) -> Callable[[Any], Any]:
    """Return the loader's collator, or a copy of it that pads if it is trl's padding-free one.

    That one joins a batch into one long sequence. Not every model keeps the texts in it apart in eval mode, and a
    memory could not draw them one by one.
    """
    if not getattr(trainer.data_collator, "padding_free", False):
        return loader.collate_fn
    collator = copy(trainer.data_collator)
    collator.padding_free = False
    return collator


def _trains_without_labels(trainer: Any) -> bool:
    """Return whether this is one of trl's trainers for preferences or rewards, such as DPO, KTO and GRPO."""
    trl_classes = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.partition(".")[0] == "trl"]
    return bool(trl_classes) and "SFTTrainer" not in trl_classes


def _batch_plain_texts(trainer: Any, examples: Any, batch_size: int) -> list[dict[str, Any]]:
    """Tokenize texts, or examples with a `text` column, into batches in which every token and the end are scored."""
    entries = (examples[index] for index in range(len(examples)))
    texts: list[Any] = [entry.get("text") if isinstance(entry, Mapping) else entry for entry in entries]
    tokenizer = unwrap_tokenizer(trainer.processing_class)
    if not all(isinstance(text, str) for text in texts):
        raise UserError(
            f"The examples that {type(trainer).__name__} trains on have no labels, so they cannot be scored or "
            "replayed. Give a list of plain texts, a data set with a `text` column, or ready-made batches with "
            "`input_ids`, `attention_mask` and `labels`."
        )
    end = tokenizer.eos_token or ""
    max_length = getattr(trainer.args, "max_length", None)
    batches = []
    for start in range(0, len(texts), batch_size):
        ended_texts = [text.removesuffix(end) + end for text in texts[start : start + batch_size]]
        encoded = tokenizer(
            ended_texts, padding=True, padding_side="right", truncation=True, max_length=max_length, return_tensors="pt"
        )
        labels = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, IGNORED_LABEL)
        batches.append(
            {"input_ids": encoded["input_ids"], "attention_mask": encoded["attention_mask"], "labels": labels}
        )
    return batches


def _holds_single_examples(source: Any) -> bool:
    """Return whether `source` is a data set of single examples, rather than one batch or a collection of batches."""
    if isinstance(source, DataLoader | Mapping):
        return False
    if isinstance(source, Dataset) or hasattr(source, "column_names"):
        return True
    with suppress(TypeError, IndexError):
        first = source[0]
        if not (isinstance(first, Mapping) and isinstance(source[-1], Mapping)):
            return isinstance(first, str)
        if "input_ids" in first:
            return np.ndim(first["input_ids"]) == 1
        labels = next((first[key] for key in ("labels", "label", "label_ids") if key in first), 0)
        return np.ndim(labels) == 0
    return False


def _tokenize_like_trainer(trainer: Any, examples: Any) -> Any:
    """Tokenize examples as trl's SFTTrainer does, without packing or shuffling. Other trainers leave them as they are.

    trl has no public way to prepare a further data set without evaluating on it. It also keeps private the user's
    formatting function, and whether it skips preparation, which it does for images as well as on request.
    """
    if not hasattr(trainer, "_prepare_dataset") or getattr(trainer, "_skip_prepare_dataset", False):
        return examples
    import datasets

    args = copy(trainer.args)
    args.shuffle_dataset = False
    if not isinstance(examples, datasets.Dataset):
        entries = (examples[index] for index in range(len(examples)))
        records = [{args.dataset_text_field: entry} if isinstance(entry, str) else entry for entry in entries]
        examples = datasets.Dataset.from_list(records)

    # The function was written for the training data's columns. Another task may have plain texts or chats already.
    formatting_function = trainer._formatting_func
    has_only_standard_columns = set(examples.column_names) <= {args.dataset_text_field, "messages", "input_ids"}
    if has_only_standard_columns and not _can_format(formatting_function, examples):
        formatting_function = None
    packing = False
    return trainer._prepare_dataset(examples, trainer.processing_class, args, packing, formatting_function, "watched")


def _can_format(formatting_function: Any, examples: Any) -> bool:
    """Return whether there is a formatting function, and it makes a text of the first example."""
    with suppress(KeyError, TypeError):
        return bool(formatting_function(examples[0]))
    return False


class LossScaling(NamedTuple):
    """How a trainer's loss in one update relates to the mean loss of that update's examples.

    Attributes:
        process_factor: The factor that the loss gets from the number of processes or GPUs.
        loss_averages_batches: Whether the loss function itself averages over all the batches of an update.
        trainer_divides: Whether the trainer divides each batch's loss by the number of batches.
    """

    process_factor: float = 1.0
    loss_averages_batches: bool = True
    trainer_divides: bool = False

    def weight(self, batch_count: int) -> float:
        """Return the multiple of the mean loss whose gradient an update of `batch_count` batches accumulates."""
        summed_batches = 1 if self.loss_averages_batches else batch_count
        divisor = batch_count if self.trainer_divides else 1
        return self.process_factor * summed_batches / divisor


def measure_loss_scaling(trainer: Any, train_loader: DataLoader) -> LossScaling:
    """Find out how the trainer scales its loss across accumulated batches and processes, by trying it on one batch.

    The trainer leaves the averaging to any model or `compute_loss` that accepts `num_items_in_batch`, the number of
    labels in the whole update. Many accept it and ignore it, so this has to be measured.
    """
    gpu_count = max(1, trainer.args.n_gpu)  # With several in one process, the trainer splits each batch between them.
    replica_count = process_count() * gpu_count
    if trainer.args.gradient_accumulation_steps == 1 and replica_count == 1:
        return LossScaling()
    with preserve_random_state():
        small_loader = DataLoader(
            train_loader.dataset, PROBE_BATCH_SIZE * gpu_count, collate_fn=train_loader.collate_fn
        )
        batch = next(iter(small_loader))
    label_count = None
    if isinstance(batch, Mapping):  # GRPO's batch is a list of prompts, for which it has yet to generate replies.
        batch = broadcast_from_first(dict(batch))
        _, label_count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    trainer_divides = _trainer_divides_loss(trainer, counts_labels=label_count is not None)
    if label_count is None:  # There is nothing to try. A trainer that does not divide has a loss that does so itself.
        return LossScaling(loss_averages_batches=not trainer_divides, trainer_divides=trainer_divides)

    loss_given_label_count = _make_loss_probe(trainer, batch)
    process_factor = 1.0
    loss_averages_batches = False
    if loss := loss_given_label_count(label_count):
        loss_averages_batches = loss_given_label_count(2 * label_count) / loss < HALVED_LOSS_RATIO
        if replica_count > 1:
            with suppress(TypeError, ZeroDivisionError):  # a `compute_loss_func` may insist on a count
                ratio = abs(loss / loss_given_label_count(None))
                # Rounding to a power of the replica count leaves out small differences in how tokens are counted.
                process_factor = replica_count ** round(math.log(ratio, replica_count))
    return LossScaling(process_factor, loss_averages_batches, trainer_divides)


def _make_loss_probe(trainer: Any, batch: dict[str, Any]) -> Callable[[Any], float]:
    """Return a function from `num_items_in_batch` to the trainer's loss on `batch`, which leaves the trainer unchanged.

    trl's `compute_loss` adds to the running means in `_metrics`, so it runs on a copy of the trainer with its own.
    `_prepare_inputs` is what `training_step` applies before `compute_loss`, and subclasses override it.
    """
    trainer_copy = copy(trainer)
    if hasattr(trainer, "_metrics"):
        trainer_copy._metrics = deepcopy(trainer._metrics)

    # DataParallel splits the batch and the count. Calling DDP's wrapper would change when it synchronises.
    model = trainer.model_wrapped if trainer.args.n_gpu > 1 else trainer.model

    def loss_given_label_count(label_count: Any) -> float:
        with eager_eval_mode(trainer.model):
            inputs = trainer_copy._prepare_inputs(dict(batch))
            return float(trainer_copy.compute_loss(model, inputs, num_items_in_batch=label_count).mean())

    return loss_given_label_count


def _trainer_divides_loss(trainer: Any, counts_labels: bool) -> bool:
    """Return whether the trainer divides each batch's loss by the number of batches in the update.

    Unless a subclass has set `loss_is_scaled_for_ga`, the rule is not exposed, so this repeats `training_step`'s.
    """
    is_scaled_already = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled_already is None:
        model_gets_count = trainer.model_accepts_loss_kwargs and counts_labels
        is_scaled_already = model_gets_count or trainer.compute_loss_func is not None
    return not is_scaled_already
