"""A probe: how far the weights are from where they were at the first look."""

import mindgap


class Distance(mindgap.Probe):
    start = None

    def measure(self, step: int) -> dict[str, float]:
        now = {name: weight for name, weight in self.model.named_parameters() if weight.ndim > 1}
        self.start = self.start or {name: weight.clone() for name, weight in now.items()}
        return {name: float((weight - self.start[name]).norm()) for name, weight in now.items()}
