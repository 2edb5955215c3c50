"""What goes into composing a run's settings, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import OmegaConf

from mindgap.config.hydra_jobs import Job
from mindgap.config.keys import resolve_alias
from mindgap.config.settings import Settings, read_settings
from mindgap.store.identity import FlatConfig


@dataclass(frozen=True)
class Overrides:
    """Everything that makes a run's settings differ from the config files.

    Each of the first three fields wins over those after it, and all three win over a strategy's recipe.

    Attributes:
        command_line: The overrides from the command line, such as `lr=0.5`.
        inherited: Values by dotted key that the user chose for an earlier run. Those that no longer apply are ignored.
        defaults: Values by dotted key that replace the defaults of the built-in config files.
        init_head: The kind of head of the run that `init` names, such as "cosine". Recipes depend on it.
        init_is_linear: Whether the model that `init` names is a single linear layer. Recipes depend on it.
    """

    command_line: Sequence[str]
    inherited: FlatConfig = field(default_factory=dict)
    defaults: FlatConfig = field(default_factory=dict)
    init_head: str | None = None
    init_is_linear: bool = False


@dataclass(frozen=True)
class ResolvedConfig:
    """The validated settings of one run, with a record of where they came from.

    Attributes:
        settings: The settings.
        overrides: The overrides that they were composed from.
        presets: The overrides that the strategy's recipe added.
        explicit_keys: The sorted keys that the user chose, as opposed to defaults and presets.
        job: The same config in the form that Hydra saves and shows to callbacks.
        typed_keys: Those of `explicit_keys` that are on this command line or in the user's own config files, and not
            from an earlier run or a built-in named sweep.
    """

    settings: Settings
    overrides: Overrides
    presets: list[str]
    explicit_keys: list[str]
    job: Job
    typed_keys: frozenset[str] = frozenset()

    def key_changed_by(self, key: str) -> str:
        """Return the setting that an override of `key` changes in this run, which differs if `key` is an alias."""
        return resolve_alias(OmegaConf.create(self.job.values), key)

    def with_values(self, **values: Any) -> "ResolvedConfig":
        """Return a copy in which some top-level settings have other values, and validate it again."""
        job = replace(self.job, values=self.job.values | values)
        return replace(self, settings=read_settings(self.settings.config | values), job=job)
