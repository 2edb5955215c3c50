"""Judging an update by its measures other than accuracy, and a chat model by its answers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mindgap.metrics.measures import KL, LOSS, PERPLEXITY, Measure, Measured, drop, require_reachable
from mindgap.report.table import significant
from mindgap.store.summary import Summary, has_accuracy
from mindgap.support.console import listed
from mindgap.support.errors import UserError

FLAG = "--max-measure-drop"
LANGUAGE_LIMIT = 0.1  # of the loss, in nats: about a tenth of the perplexity
LEARNED_SHARE = 0.01  # of the new task's value before
SURPRISE = 5.0  # nats: a token of an earlier answer has become 150 times less likely
MeasureLimits = Mapping[str, float | None]


@dataclass(frozen=True)
class Measures:
    summary: Summary
    limits: dict[str, float]
    rows: list[Measured]

    @classmethod
    def of(cls, summary: Summary, given: MeasureLimits, rows: list[Measured]) -> "Measures":
        known = summary.get("measures", {})
        for name in (name for name in given if name not in known):
            raise UserError(f"{FLAG} {name}: this run has no such measure. It has {listed(known, 10) or 'none'}.")
        for name, limit in given.items():
            if limit is not None and known[name]["higher_is_better"]:
                require_reachable(f"{FLAG}: {name}", limit, known[name]["before"] + known[name]["final"])
        limits = {LOSS: LANGUAGE_LIMIT} if summary.get("language") and PERPLEXITY not in given else {}
        return cls(summary, {name: limit for name, limit in (limits | dict(given)).items() if limit is not None}, rows)

    @property
    def by_name(self) -> dict[str, Measure]:
        return self.summary.get("measures", {})

    @property
    def lead(self) -> bool:
        """Whether they say more than accuracy does."""
        return bool(self.summary.get("language")) or not has_accuracy(self.summary)

    def holds(self, name: str) -> bool:
        return (final := self.by_name[name]["final_drop"]) is not None and final <= self.limits[name] * (1 + 1e-9)

    def failures(self) -> Iterator[str]:
        for name in (name for name in self.limits if not self.holds(name)):
            final = self.by_name[name]["final_drop"]
            finding = "is not finite" if final is None else f"is worse by {significant(final)}"
            yield f"an earlier task's {name} {finding}, against {FLAG} {name}={self.limits[name]:g}"
        learned = {name: flag for name, own in self.by_name.items() if (flag := _has_learned(name, own)) is not None}
        if self.lead and learned and not any(learned.values()):
            yield f"the update did not learn its new task, where {listed(learned)} improved by less than 1%"

    def doubts(self) -> Iterator[str]:
        if not has_accuracy(self.summary) and not self.limits:
            yield f"Nothing limits the drops, whose unit only you know. Add {FLAG} {next(iter(self.by_name))}=X."
        if self.summary.get("only_new_rows") and KL not in self.limits:
            yield f"The earlier test rows are the new task's, so no loss could show. Add others, or {FLAG} {KL}=X."
        plain = [own for own in self.summary.get("prompts", ()) if own["plain"]]
        changed = [own for own in plain if own["surprise"] > SURPRISE and own["before"] != own["after"]]
        if 2 * len(changed) > len(plain):
            yield (
                f"The model no longer answers {len(changed)} of {len(plain)} everyday questions as it did. To "
                f"“{changed[0]['prompt']}” it says “{changed[0]['after'][:60]}”. Read its answers, and add "
                "chats to the earlier test rows."
            )


def _has_learned(name: str, measure: Measure) -> bool | None:
    before, after = measure["before"][-1], measure["final"][-1]
    if name in (KL, PERPLEXITY) or before is None or after is None:
        return None
    return -drop(name, measure["higher_is_better"], before, after) > LEARNED_SHARE * abs(before)
