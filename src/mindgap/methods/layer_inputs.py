"""Collecting the inputs that a model's layers receive on the examples in the memory."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mindgap.methods.calls import ModelBatch, eager_eval_mode


def register_input_hook(layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
    """Pass the layer's first argument to `collect`, as float32 or wider, whenever the layer is called."""

    def hook(_: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs = [*args, *kwargs.values()][0]
        with torch.autocast(inputs.device.type, enabled=False):  # a model may turn autocast on inside its `forward`
            collect(inputs.to(torch.promote_types(inputs.dtype, torch.float32)))

    return layer.register_forward_pre_hook(hook, with_kwargs=True)


def collect_layer_inputs(
    model: nn.Module,
    memory: Iterable[ModelBatch],
    layers: Mapping[str, nn.Module],
    *,
    run_model: Callable[[ModelBatch], object],
    collect: Callable[[str, Tensor, ModelBatch], None],
    register_hook: Callable[[nn.Module, Callable[[Tensor], None]], RemovableHandle] = register_input_hook,
) -> int:
    """Run the model once over the memory, without changing it, and return the number of examples.

    Args:
        model: The model, which is put in eval mode for the pass.
        memory: The batches to run.
        layers: The layers whose inputs are wanted, by name.
        run_model: Calls the model on one batch.
        collect: Receives a layer's name, its inputs and the current batch, whenever one of the layers is called.
        register_hook: Attaches a callback to one layer.
    """

    def collect_for_current_batch(name: str, inputs: Tensor) -> None:
        collect(name, inputs, batch)  # `batch` is the variable of the loop below

    hooks = [register_hook(layer, partial(collect_for_current_batch, name)) for name, layer in layers.items()]
    example_count = 0
    with eager_eval_mode(model, hooks):
        for batch in memory:
            run_model(batch)
            example_count += len(batch)
    return example_count
