"""Running a model in eval mode, with its own weights or with others, and leaving no trace in it.

Some layers merge adapters in `eval()`, cache what they compute there, or go on calibrating."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindgap.models.shards import is_sharded, local, overwrite, reshard

Weights = Mapping[str, Tensor]  # some of a model's parameters and buffers, by name
# A forward pass may install forward hooks, and note that in an attribute. Other hooks are left as they are.
_HOOKS = {name for name in vars(nn.Module()) if "hooks" in name and "forward" not in name}
_PLAIN = dict, OrderedDict, defaultdict, list
_LARGE = 2**16  # so many integers in a buffer are a mask or packed weights, and not counters


class Writes(TorchDispatchMode):
    """Keeps the earlier values of every tensor that is changed in place."""

    def __init__(self) -> None:
        super().__init__()
        self.earlier: list[tuple[Tensor, Tensor]] = []

    def keep(self, tensor: Tensor) -> None:
        self.earlier.append((local(tensor), local(tensor).clone()))

    def undo(self) -> None:
        while self.earlier:
            tensor, values = self.earlier.pop()
            tensor.data.copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_leaves(given.get(argument.name, ())):
                    self.keep(tensor)
        return func(*args, **(kwargs or {}))


@contextmanager
def eval_mode(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """`swap_weights`, without autocast and without moving a random stream."""
    device = next(model.parameters(), torch.empty(0)).device
    generators = torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
    with generators, torch.autocast(device.type, enabled=False), swap_weights(model, weights):
        yield


@contextmanager
def swap_weights(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """The model in eval mode, with these `weights` in place of its own. Afterwards it is as it was."""
    with torch.no_grad(), preserve_state(model) as writes:
        switching = writes if has_own_modes(model) else nullcontext()
        if weights:
            with switching:
                model.train()  # so that whatever eval mode has merged or cached is made again
            _lend(model, weights, writes)
        with switching:
            model.eval()
        yield


def checksums(model: nn.Module) -> dict[str, float]:
    """Of the weights that train, to see whether something has written to them."""
    plain = ((n, local(p)) for n, p in model.named_parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    return {name: float(own.norm().nan_to_num()) for name, own in plain}


def written_since(before: Mapping[str, float], model: nn.Module) -> str | None:
    """The first weight that no longer has these `checksums`."""
    return next((name for name, value in checksums(model).items() if before.get(name, value) != value), None)


def has_own_modes(model: nn.Module) -> bool:
    """Whether `train()` or `eval()` may do more than set a flag."""
    kinds = {type(module) for module in model.modules()}
    return any(kind.train is not nn.Module.train or kind.eval is not nn.Module.eval for kind in kinds)


@contextmanager
def preserve_state(model: nn.Module, others: Iterable[object] = ()) -> Iterator[Writes]:
    """Put back the model's attributes and buffers, the attributes of `others`, and what changes under the `Writes`."""
    reshard(model)
    writes, modules = Writes(), [module for module in model.modules() if not _is_lazy(module)]
    modes = [(module, module.training) for module in model.modules()]
    contents = [(held, held.copy() if held else ()) for owner in (*modules, *others) for held in _containers(owner)]
    storages = [
        (p, p.data) for module in modules for p in module._parameters.values() if p is not None and not is_sharded(p)
    ]
    buffers = [(module, name, own) for module in modules for name, own in module._buffers.items() if _may_change(own)]
    try:
        for module, name, buffer in buffers:
            module._buffers[name] = buffer.detach().clone()
        for module in modules:
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:  # its forward pass writes
                writes.keep(module.weight)
        yield writes
    finally:
        reshard(model)
        writes.undo()
        for parameter, data in storages:
            if parameter.data_ptr() != data.data_ptr():
                parameter.data = data
        for held, earlier in contents:
            _refill(held, earlier)
        for module, name, buffer in buffers:  # TorchScript keeps these two elsewhere
            module._buffers[name] = buffer
        for module, training in modes:
            if module.training != training:
                module.training = training
        torch.clear_autocast_cache()


def _lend(model: nn.Module, weights: Weights, writes: Writes) -> None:
    torch.clear_autocast_cache()
    for name, parameter in model.named_parameters():
        if name in weights and is_sharded(parameter):  # FSDP holds on to the storage
            writes.keep(parameter)
            overwrite(parameter, weights[name])
        elif name in weights:
            parameter.data = weights[name].to(parameter.device, parameter.dtype)
    for name, buffer in model.named_buffers():
        if name in weights and _may_change(buffer) and weights[name].shape == buffer.shape:
            buffer.copy_(weights[name])


def _is_lazy(module: nn.Module) -> bool:
    """Its first forward pass has to last."""
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


def _may_change(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return buffer is not None and (buffer.is_floating_point() or buffer.numel() < _LARGE)


def _containers(owner: object) -> list[Any]:
    attributes = owner if isinstance(owner, dict) else vars(owner)
    held = (value for name, value in attributes.items() if name not in _HOOKS and type(value) in _PLAIN)
    return [attributes, *held]


def _refill(held: Any, earlier: Any) -> None:
    """Only what differs is touched, since another thread may be serving the same model."""
    if not earlier:
        held.clear()
    elif isinstance(held, list):
        if list(map(id, held)) != list(map(id, earlier)):
            held[:] = earlier
    else:
        for key in held.keys() - earlier.keys():
            held.pop(key, None)
        held.update({key: value for key, value in earlier.items() if key not in held or held[key] is not value})
