"""A second device for machines that have none. It computes on the CPU, and raises where CUDA would: when devices mix.

Importing this registers a torch backend for good, so it needs a process of its own."""

import sys

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


_setup_privateuseone_for_python_backend("standin", Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter stays the same object, as on CUDA
DEVICE = torch.device("standin", 0)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these take indices from the CPU


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    def __reduce_ex__(self, protocol):  # as if loaded with map_location="cpu"
        return self.held.__reduce_ex__(protocol)

    def __repr__(self):
        return f"Elsewhere({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        operands = pytree.tree_leaves((args[:1], args[2:]) if kind in INDEXING else (args, kwargs))
        strays = [t for t in operands if isinstance(t, torch.Tensor) and not isinstance(t, cls) and t.ndim]
        written = (
            bool(operator._schema.is_mutable) and isinstance(args[0], torch.Tensor) and not isinstance(args[0], cls)
        )
        if (strays or written) and kind is not aten.copy_:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got one on the CPU")
        result = on_the_cpu(operator, *args, **kwargs)
        return result if written else return_and_correct_aliasing(operator, args, kwargs, result)


def on_the_cpu(operator, *args, **kwargs):
    args, kwargs = pytree.tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))
    if (device := kwargs.get("device")) is not None:
        kwargs["device"] = torch.device("cpu")
    result = operator(*args, **kwargs)
    return (
        result if device is not None and device.type == "cpu" else pytree.tree_map_only(torch.Tensor, Elsewhere, result)
    )


def copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


# Operators that make a tensor have no operand to dispatch on.
library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for name in ("empty.memory_format", "empty_strided", "arange.start_step", "eye.m", "eye.default"):
    packet, _, overload = name.partition(".")
    factory = getattr(getattr(aten, packet), overload or "default")
    library.impl(factory, lambda *args, factory=factory, **kwargs: on_the_cpu(factory, *args, **kwargs), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start):
    library.impl(factory, lambda *args, factory=factory, **kwargs: on_the_cpu(factory, *args, **kwargs), "PrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Strategy(SingleDeviceStrategy):
    def teardown(self):
        """Parameters cannot be swapped back to the CPU while a failed step's graph holds them."""
        if sys.exc_info()[0] is None:
            super().teardown()


def trainer(accelerator, **options):
    """In place of Lightning's `Trainer`: any accelerator but `cpu` is the stand-in."""
    if accelerator == "cpu":
        return Trainer(accelerator=accelerator, **options)
    return Trainer(strategy=Strategy(DEVICE, Accelerator()), **options)
