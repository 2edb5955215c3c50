"""The named strategies. Each takes its parts from its file in conf/strategy/, and any can be replaced by keyword."""

from typing import Any, ClassVar

from typing_extensions import Self

from mindgap.config.parts import PARTS, settings_of, strategy_arguments
from mindgap.models.classifier import Classifier
from mindgap.training.strategy import Strategy


class _Named(Strategy):
    name: ClassVar[str]

    def __init__(self, model: Classifier, **parts: Any) -> None:
        super().__init__(model, **(parts if parts.keys() >= set(PARTS) else self.recipe() | parts))

    @classmethod
    def recipe(cls) -> dict[str, Any]:
        """Its parts, without the presets that depend on the benchmark and the model."""
        return {slot: part for slot, part in strategy_arguments(settings_of(cls.name)).items() if slot in PARTS}

    @classmethod
    def from_overrides(cls, model: Classifier, *overrides: str) -> Self:
        """Exactly as `mindgap train strategy=NAME OVERRIDES` sets it up, presets included."""
        settings = settings_of(cls.name, list(overrides))
        own = {key: value for key, value in settings.strategy.items() if key != "_target_"}
        return cls(model, **strategy_arguments(settings), **own)


class Finetune(_Named):
    name = "finetune"


class Joint(_Named):
    name = "joint"


class LPRStrategy(_Named):
    name = "lpr"


class LPRReleased(_Named):
    name = "lpr_released"


class LPROnline(_Named):
    name = "lpr_online"


class ER(_Named):
    name = "er"


class NCM(_Named):
    name = "ncm"


class ACE(_Named):
    name = "ace"


class Angular(_Named):
    name = "angular"


class AAR(_Named):
    name = "aar"


class Steady(_Named):
    name = "steady"


class DERPlusPlus(_Named):
    name = "derpp"


class AGEM(_Named):
    name = "agem"


class GEM(_Named):
    name = "gem"


class MIR(_Named):
    name = "mir"


class EWC(_Named):
    name = "ewc"


class LwF(_Named):
    name = "lwf"
