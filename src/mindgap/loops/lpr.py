"""Layerwise Proximal Replay as a hook on any torch optimizer."""

from mindgap.loops.batches import Source, batches_of
from mindgap.methods.lpr.dense import DenseLPR


class LPR(DenseLPR):
    """Before each `optimizer.step()`, multiplies each layer's gradient from the right by P = (I + ω ZᵀZ)⁻¹, where
    the rows of Z are that layer's inputs on the memory. Until `refresh` is called, P is the identity.

    Args:
        omega: ω. 0 leaves the optimizer as it is.
        exclude: modules to leave alone, such as the head.
        biases: precondition biases too, through a column of ones in Z.
        beta: if given, `omega` is Yoo's ω₀ and ω = ω₀ / (n·m^β), for n examples with m positions each.
    """

    def refresh(self, memory: Source) -> None:
        """Compute P for the layers that are trainable now, from inputs or batches, with or without labels."""
        self.fit(batches_of(memory, self.model, labelled=False))
