"""Taking the scores and the loss out of whatever a user's model returns, and comparing outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mindgap.support.errors import UserError


def extract_scores(output: Any) -> Tensor:
    """Return the scores in a model's output: a tensor, anything with `logits`, `(scores,)` or `(loss, scores)`."""
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(scores, tuple) and (len(scores) == 1 or (len(scores) == 2 and extract_loss(scores) is not None)):
        scores = scores[-1]
    if not isinstance(scores, Tensor):
        raise UserError(f"The model returns a {type(output).__name__}. It has to be a tensor, or have `.logits`.")
    return scores


def extract_loss(output: Any) -> Tensor | None:
    """Return the scalar loss in a model's output, or None if there is none."""
    first_item = output[0] if isinstance(output, tuple) else output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", first_item)
    return loss if isinstance(loss, Tensor) and not loss.ndim else None


def match_target_shape(outputs: Tensor, targets: Tensor) -> Tensor:
    """Reshape `outputs` like `targets` if the two differ only in dimensions of size 1.

    Otherwise (N, 1) against (N,) would broadcast, and a loss would compare every output with every target.
    """
    return outputs.reshape(targets.shape) if outputs.squeeze().shape == targets.squeeze().shape else outputs
