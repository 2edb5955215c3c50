"""Layerwise Proximal Replay as a hook on any torch optimizer."""

from mindgap.loops.evaluation.batches import Source, batches_of, unwrapped
from mindgap.loops.evaluation.label_alignment import with_labels
from mindgap.methods.lpr.dense import DenseLPR


class LPR(DenseLPR):
    """In each `optimizer.step()`, turns each layer's update Δ into ΔP, with P = (I + ω ZᵀZ)⁻¹, where the rows of Z are
    that layer's inputs on the memory. Until `refresh` is called, P is the identity.

    With `torch.optim.SGD` itself, P multiplies the gradient, as in the papers. With any other optimizer, it multiplies
    the change that the step made, weight decay included.

    Args:
        omega: ω. 0 leaves the optimizer as it is.
        exclude: modules to leave alone, such as the head.
        biases: precondition biases too, through a column of ones in Z.
        beta: if given, `omega` is Yoo's ω₀ and ω = ω₀ / (n·m^β), for n examples with m positions each.
        on_gradient: multiply the gradient whatever the optimizer. Adam and its like then undo much of the damping.
    """

    def refresh(self, memory: Source) -> None:
        """Compute P for the layers that are trainable now, from inputs or batches, with or without labels."""
        batches = batches_of(memory, self.model, labelled=False)
        is_decoder = getattr(getattr(unwrapped(self.model), "config", None), "is_encoder_decoder", False)
        self.fit(with_labels(batch) if is_decoder and batch.labels is not None else batch for batch in batches)
