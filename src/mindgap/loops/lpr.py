"""Layerwise Proximal Replay as a hook on any torch optimizer."""

from mindgap.loops.evaluation.batches import BatchSource, read_batches, unwrap_model
from mindgap.loops.evaluation.label_alignment import with_labels_as_input
from mindgap.methods.lpr.dense import DenseLPR


class LPR(DenseLPR):
    """Layerwise Proximal Replay (Yoo et al. 2024): damps the updates that would change a layer's outputs on old data.

    In each `optimizer.step()`, it turns each layer's update Δ into ΔP, with P = (I + ω ZᵀZ)⁻¹. The rows of Z are that
    layer's inputs on a memory of earlier examples. Call `refresh(memory)` after each task. Until then, P is the
    identity. LPR does not replay the memory, so your loop should still train on it.

    With `torch.optim.SGD` itself, P multiplies the gradient, as in the papers. With any other optimizer, it multiplies
    the change that the step made, including weight decay. Closures, gradient accumulation and mixed precision work as
    they are. It covers Linear, Conv2d and BatchNorm2d layers with up to 8,192 inputs to each output, and gives an
    `LPRWarning` about other trainable layers.

    Args:
        model: The model to train.
        optimizer: The optimizer that trains it. LPR hooks into its `step`.
        omega: The strength ω. 0 leaves the optimizer as it is.
        exclude: Modules to leave alone, such as the head.
        biases: Whether to precondition the biases too, through a column of ones in Z.
        beta: If given, `omega` is Yoo's ω₀, and ω = ω₀ / (n·m^β) for n examples with m positions each.
        on_gradient: Whether to multiply the gradient whatever the optimizer. Adaptive optimizers such as Adam then
            undo much of the damping.

    Raises:
        UserError: If `omega` is negative or not finite, or the optimizer trains none of the model's parameters.

    Example:
        ```python
        import torch
        import torch.nn.functional as F
        from torch import nn

        import mindgap

        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        lpr = mindgap.LPR(model, optimizer, omega=0.01)

        old_inputs = torch.randn(64, 8)
        lpr.refresh(old_inputs)  # after each task

        inputs, labels = torch.randn(16, 8), torch.randint(3, (16,))
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()  # this update is damped
        ```
    """

    def refresh(self, memory: BatchSource) -> None:
        """Compute P from the memory, for the layers that are trainable at this moment.

        Args:
            memory: Examples of the earlier tasks: a tensor of inputs, one batch, a list of batches or a DataLoader.
                Labels are optional, except for an encoder-decoder that makes its decoder's inputs from them.

        Raises:
            UserError: If the batches cannot be read, or the model calls no layer that LPR covers.
            Diverged: If a layer's inputs on the memory are not finite.
        """
        batches = read_batches(memory, self.model, require_labels=False)
        config = getattr(unwrap_model(self.model), "config", None)
        if getattr(config, "is_encoder_decoder", False):
            batches = (batch if batch.labels is None else with_labels_as_input(batch) for batch in batches)
        self.fit(batches)
