"""Running a model in eval mode, with its own weights or with others, and leaving no trace in it.

Calling `model.eval()` and then `model.train()` is not enough, because evaluation changes some models:

| Example | What it changes | How that is undone |
|---|---|---|
| A BatchNorm layer that the user froze with `eval()` | `train()` unfreezes it. | Each module's mode is restored. |
| A LoRA layer that runs `weight.data += B @ A` in `eval()` | A weight, in place | `UndoLog` records the write. |
| A layer that runs `weight.data = merged` in `eval()` | A weight's storage | The old storage is put back. |
| A layer that sets `self.cache[size] = bias` | An attribute | Attributes, dicts and lists are restored. |
| A 4-bit layer, which repacks its weight | The weight's `quant_state` | A parameter's attributes are restored. |
| A quantisation observer, which goes on calibrating | A buffer | The layer works on a copy of the buffer. |
| `nn.Embedding(max_norm=1)`, which rescales in `forward` | A weight, in place | The weight is saved beforehand. |
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindgap.models.shards import is_sharded, local_shard, overwrite, reshard

Weights = Mapping[str, Tensor]  # some of a model's parameters and buffers, by name

# A forward pass may install forward hooks and note that in an attribute, so both are restored together. The
# attributes in which a module keeps its other hooks are left as they are.
_UNRESTORED_HOOK_ATTRIBUTES = {name for name in vars(nn.Module()) if "hooks" in name and "forward" not in name}
_RESTORED_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list)
# An integer buffer with at least this many elements is a mask or holds packed weights. A smaller one may be a counter.
_LARGE_BUFFER_SIZE = 2**16


class UndoLog(TorchDispatchMode):
    """A context manager that saves the values of every tensor that is changed in place, so that `undo` can reset them.

    Attributes:
        saved_values: A pair for each write, oldest first: a view of the tensor, and a copy of its values before the
            write.
    """

    def __init__(self) -> None:
        super().__init__()
        self.saved_values: list[tuple[Tensor, Tensor]] = []

    def save(self, tensor: Tensor) -> None:
        """Save the tensor's present values. Of a sharded tensor, only this process's shard is saved."""
        view = local_shard(tensor)
        self.saved_values.append((view, view.clone()))

    def undo(self) -> None:
        """Write the saved values back, newest first, and empty the log."""
        while self.saved_values:
            tensor, values = self.saved_values.pop()
            tensor.data.copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Save each tensor that the operator's schema marks as written to, and then run the operator."""
        kwargs = kwargs or {}
        argument_names = [argument.name for argument in func._schema.arguments]
        values_by_name = dict(zip(argument_names, args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_leaves(values_by_name.get(argument.name, ())):
                    self.save(tensor)
        return func(*args, **kwargs)


@contextmanager
def eval_mode(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """Put the model in eval mode, without gradients or autocast, and afterwards restore it completely.

    torch's random state is restored too, so evaluating does not change the course of training.

    Args:
        model: The model to evaluate.
        weights: Parameters and buffers to use in place of the model's own, such as a moving average.
    """
    device = next(model.parameters(), torch.empty(0)).device
    cuda_devices = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(cuda_devices, device_type="cuda"),
        torch.autocast(device.type, enabled=False),
        swap_weights(model, weights),
    ):
        yield


@contextmanager
def swap_weights(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """Put the model in eval mode, without gradients and with `weights` in place of its own, and afterwards restore it.

    Unlike `eval_mode`, this leaves autocast and the random state alone.
    """
    with torch.no_grad(), preserve_state(model) as undo_log:
        # Logging writes is slow, so it is done only where a change of mode might write.
        logging_writes = undo_log if overrides_train_or_eval(model) else nullcontext()
        if weights:
            with logging_writes:
                model.train()  # Whatever eval mode has merged or cached has to be made again from the new weights.
            _install_weights(model, weights, undo_log)
        with logging_writes:
            model.eval()
        yield


def overrides_train_or_eval(model: nn.Module) -> bool:
    """Return whether any module overrides `train()` or `eval()`, so that changing modes may do more than set a flag."""
    module_types = {type(module) for module in model.modules()}
    methods = {method for cls in module_types for method in (cls.train, cls.eval)} - {nn.Module.train, nn.Module.eval}
    # Every model of transformers has its own two methods, but they touch no tensor.
    return any(getattr(method, "__module__", None) != "transformers.modeling_utils" for method in methods)


@contextmanager
def preserve_state(model: nn.Module, other_objects: Iterable[object] = ()) -> Iterator[UndoLog]:
    """On exit, restore the model's modes, attributes and buffers, and the storage that each parameter points to.

    The parameters' values are not copied, since that would be slow. To have writes to them undone too, make the writes
    inside `with undo_log:`.

    Args:
        model: The model to restore.
        other_objects: Further objects whose attributes are restored, or dicts whose items are.

    Yields:
        A context manager that records writes to tensors, so that they are undone on exit.
    """
    reshard(model)  # Under FSDP, the state is both saved and restored in its sharded form.
    undo_log = UndoLog()
    # A lazy module, such as `nn.LazyLinear`, creates its weights in its first forward pass, and has to keep them.
    modules = [module for module in model.modules() if not _is_uninitialised(module)]
    saved_modes = [(module, module.training) for module in model.modules()]
    saved_containers = _copy_containers([*modules, *_parameter_attribute_owners(modules), *other_objects])
    saved_storages = _parameter_storages(modules)
    saved_buffers = _changeable_buffers(modules)
    try:
        for module, name, buffer in saved_buffers:
            module._buffers[name] = buffer.detach().clone()
        for module in modules:
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
                undo_log.save(module.weight)  # The forward pass rescales the weight in place.
        yield undo_log
    finally:
        reshard(model)
        undo_log.undo()
        for parameter, storage in saved_storages:
            if parameter.data_ptr() != storage.data_ptr():
                parameter.data = storage
        for container, contents in saved_containers:
            _restore_container(container, contents)
        # TorchScript keeps buffers and modes outside a module's attributes, so they are restored separately.
        for module, name, buffer in saved_buffers:
            module._buffers[name] = buffer
        for module, was_training in saved_modes:
            if module.training != was_training:
                module.training = was_training
        torch.clear_autocast_cache()


def _install_weights(model: nn.Module, weights: Weights, undo_log: UndoLog) -> None:
    """Make the model use `weights`. Call this only inside `preserve_state`, which brings the model's own back."""
    torch.clear_autocast_cache()
    for name, parameter in model.named_parameters():
        if name not in weights:
            continue
        if is_sharded(parameter):  # FSDP holds on to the storage, so the values have to be copied into it.
            undo_log.save(parameter)
            overwrite(parameter, weights[name])
        else:
            parameter.data = weights[name].to(parameter.device, parameter.dtype)
    for name, buffer in model.named_buffers():
        if name in weights and is_changeable(buffer) and weights[name].shape == buffer.shape:
            buffer.copy_(weights[name])


def _is_uninitialised(module: nn.Module) -> bool:
    """Return whether this is a lazy module that has not yet created its weights."""
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


def _parameter_storages(modules: list[nn.Module]) -> list[tuple[nn.Parameter, Tensor]]:
    """Return each parameter that is not sharded, with the tensor that it points to. No values are copied."""
    return [
        (parameter, parameter.data)
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and not is_sharded(parameter)
    ]


def _parameter_attribute_owners(modules: list[nn.Module]) -> list[object]:
    """Return the parameters that have attributes of their own, and the objects in those attributes.

    A quantized weight keeps there how its values are to be read, so the two have to be restored together.
    """
    owners: list[object] = []
    for module in modules:
        for parameter in module._parameters.values():
            if parameter is None or type(parameter) is nn.Parameter or is_sharded(parameter):
                continue
            owners.append(parameter)
            for value in vars(parameter).values():
                if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor):
                    owners.append(value)
    return owners


def _changeable_buffers(modules: list[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Return (module, name, buffer) for each buffer that a forward pass might change."""
    return [
        (module, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if is_changeable(buffer)
    ]


def is_changeable(buffer: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether a forward pass might change this buffer.

    Floats, such as `running_mean`, might change, and so might a few integers, such as `num_batches_tracked`. A large
    integer buffer, such as a causal mask or 4-bit weights, is taken to be constant, which saves copying it.
    """
    return buffer is not None and (buffer.is_floating_point() or buffer.numel() < _LARGE_BUFFER_SIZE)


def _copy_containers(owners: list[object]) -> list[tuple[Any, Any]]:
    """Return (container, shallow copy) for each owner's dict of attributes, and for the dicts and lists in that.

    An owner that is itself a dict counts as its own dict of attributes.
    """
    containers: list[Any] = []
    for owner in owners:
        attributes = owner if isinstance(owner, dict) else vars(owner)
        containers.append(attributes)
        for name, value in attributes.items():
            if name not in _UNRESTORED_HOOK_ATTRIBUTES and type(value) in _RESTORED_CONTAINER_TYPES:
                containers.append(value)
    # Most of them are empty, and need no copy.
    return [(container, container.copy() if container else ()) for container in containers]


def _restore_container(container: Any, contents: Any) -> None:
    """Give a dict or a list its earlier `contents` again.

    Only what differs is touched, since another thread may be serving the same model.
    """
    if not contents:
        container.clear()
    elif isinstance(container, list):
        if list(map(id, container)) != list(map(id, contents)):
            container[:] = contents
    else:
        for added_key in container.keys() - contents.keys():
            container.pop(added_key, None)
        changed = {key: value for key, value in contents.items() if key not in container or container[key] is not value}
        container.update(changed)
