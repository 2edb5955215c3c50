"""An example of a probe, which measures something during training. Choose it with `probes=distance`."""

import mindgap


class Distance(mindgap.Probe):
    """Measures how far each weight matrix has moved since the first evaluation."""

    start = None  # copies of the weight matrices at the first evaluation, by name

    def measure(self, step: int) -> dict[str, float]:
        """Return each weight matrix's distance from its starting point. mindgap calls this at each evaluation."""
        matrices = {name: weight for name, weight in self.model.named_parameters() if weight.ndim > 1}
        if self.start is None:
            self.start = {name: weight.clone() for name, weight in matrices.items()}
        return {name: float((weight - self.start[name]).norm()) for name, weight in matrices.items()}
