"""A second device for machines that have none. It computes on the CPU, and raises where a GPU would.

That is when devices mix, and for the kernels and types that Apple's GPUs lack. It also has autocast.
Importing this registers a torch backend for good, so it needs a process of its own."""

import sys
from pathlib import Path

import torch
import torchgen
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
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


def kernels_that_mps_lacks():
    """The operators that torch's own list gives a kernel for CUDA, but neither one for MPS nor a general one."""
    listing = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native" / "native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(listing.read_text(), yaml.CSafeLoader)}
    lacking = set()
    for name, entry in entries.items():
        delegate = entries.get(entry.get("structured_delegate"), {})
        backends = " ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())]).replace(",", "").split()
        if "CUDA" in backends and "MPS" not in backends and not any("Composite" in one for one in backends):
            lacking.add(name)
    return lacking


is_like_cuda = False  # a test may set it, to get every kernel and type
NOT_ON_MPS = kernels_that_mps_lacks() | {"take"}  # `take` came only after the oldest torch that mindgap supports


def require_mps_kernel(operator, args, result):
    if is_like_cuda:
        return
    name = operator.name().removeprefix("aten::")
    adds_integers = name.startswith("index_add") and args[0].dtype == torch.int64  # as before torch 2.9
    if name in NOT_ON_MPS or adds_integers:
        raise NotImplementedError(f"The operator {operator} is not implemented for the MPS device")
    types = [leaf.dtype for leaf in pytree.tree_leaves(result) if isinstance(leaf, Elsewhere)]
    if torch.float64 in types:
        raise TypeError(f"The MPS framework does not support float64, which {operator} gives")


waits = []  # the operators so far that would have made the CPU wait for a GPU
NEEDS_THE_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def note_any_wait(operator, args, kwargs):
    """A GPU runs behind the CPU, which has to wait whenever it reads a value or makes a blocking copy."""
    kind = operator.overloadpacket
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        has_to_wait = any(index.dtype == torch.bool or not isinstance(index, Elsewhere) for index in indices)
    elif kind is aten.copy_:
        target, source = args[:2]
        is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        has_to_wait = not isinstance(target, Elsewhere) or (is_blocking and not isinstance(source, Elsewhere))
    elif kind is aten._to_copy:
        has_to_wait = kwargs.get("device", DEVICE).type == "cpu"
    else:
        has_to_wait = bool(NEEDS_THE_VALUES & set(operator.tags))
    if has_to_wait:
        waits.append(str(operator))


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def tolist(self):
        waits.append("tolist")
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
        note_any_wait(operator, args, kwargs)
        result = on_the_cpu(operator, *args, **kwargs)
        require_mps_kernel(operator, args, result)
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
    note_any_wait(aten.copy_.default, (target, source, non_blocking), {})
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


def in_16_bits(operator):
    def lower(tensor):
        return tensor.to(torch.get_autocast_dtype("standin")) if tensor.is_floating_point() else tensor

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return operator(*pytree.tree_map_only(torch.Tensor, lower, args), **kwargs)

    return kernel


autocast_fallback = torch.library.Library("_", "IMPL")
autocast_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for lowered in (aten.linear, aten.conv2d, aten.matmul, aten.mm, aten.bmm, aten.addmm):
    library.impl(lowered.default, in_16_bits(lowered.default), "AutocastPrivateUse1")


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
    if options.get("precision") == "bf16-mixed":
        options["plugins"] = [*options.get("plugins", ()), MixedPrecision(options.pop("precision"), "standin")]
    return Trainer(strategy=Strategy(DEVICE, Accelerator()), **options)
