"""An explanation's numbers, and what to try because of them."""

from dataclasses import dataclass

from mindgap.store.summary import OWN_LOOP, Summary

STATISTICS, HEAD = "BatchNorm statistics", "head"
CLEAR_SHARE = 50  # percent of the loss that a part has to account for, to be named as its source


@dataclass(frozen=True)
class PutBack:
    name: str
    loss: float  # what remains with this part put back


@dataclass(frozen=True)
class Explanation:
    subject: str
    rows: int
    step: int | None  # where the dip was deepest, or None for the final model
    loss: float
    parts: list[PutBack]  # the most telling first

    def returns(self, part: PutBack) -> float:
        """The percentage of the loss that putting `part` back undoes."""
        return 100 * (1 - part.loss / self.loss) if self.loss > 0 else 0.0

    @property
    def source(self) -> PutBack | None:
        clear = [part for part in self.parts if self.returns(part) >= CLEAR_SHARE]
        # A stage holds statistics too, so they are the better explanation where both would do.
        return next((part for part in clear if part.name == STATISTICS), clear[0] if clear else None)

    @property
    def sentence(self) -> str:
        if self.loss <= 0:
            return f"The rows of {self.subject} that were sampled show no loss to explain."
        if part := self.source:
            return (
                f"Putting the earlier {part.name} back undoes {self.returns(part):.0f}% of the loss on {self.subject}."
            )
        return (
            f"The loss on {self.subject} is spread over the network: putting back any one part undoes less than half."
        )


def advice(summary: Summary, failed: list[str], explanation: Explanation | None) -> list[str]:
    """Settings to try in the next attempt."""
    config, lines = summary["config"], []
    if summary["benchmark"] == OWN_LOOP:
        return ["mindgap.Stabilizer protects earlier tasks in your own loop."] if failed != ["min_new"] else []
    source = explanation.source.name if explanation and explanation.source else ""
    if failed != ["min_new"]:
        gentler = f"lr={config['lr'] / 3:.2g}"
        if source == STATISTICS:
            lines.append("The statistics followed the new data. protect=statistics keeps them as they were.")
        elif source == HEAD:
            lines.append(
                "The head leans towards the new data. Check their labels, then replay more: "
                f"replay_size={2 * max(config['replay_size'], config['batch_size'])}."
            )
        else:
            cause = "The features moved. " if source else ""
            lines.append(f"{cause}Try {gentler}, or freeze=true to train the head alone.")
        if summary["strategy"] != "steady":
            lines.append("strategy=steady limits how far the statistics, the head and the features move.")
    if "min_new" in failed:
        lines.append(f"The new task needs more training: try steps={2 * summary['steps'][-1]}.")
    return lines
