"""Expand a sweep's overrides into its distinct jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from mindgap.config.composer import Composer
from mindgap.config.keys import UnusedKey
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.run.init_from import resolve_run_config
from mindgap.store.identity import run_name
from mindgap.support.errors import UserError

# One job's overrides by key, such as {"lr": "lr=0.1"}.
JobOverrides = dict[str, str]
# The overrides that a sweep tries for each key, such as {"lr": ["lr=0.1", "lr=0.5"], "seed": ["seed=0"]}.
Axes = dict[str, list[str]]


@dataclass(frozen=True)
class GridPoint:
    """One job of a sweep.

    Attributes:
        name: The path of the job's folder, relative to the sweep's folder.
        resolved_config: The job's resolved config.
    """

    name: str
    resolved_config: ResolvedConfig


def expand_sweep(composer: Composer, overrides: list[str]) -> list[GridPoint]:
    """Return the distinct jobs of a sweep's command line, such as `["strategy=joint,lpr", "omega=0.1,1"]`.

    A job leaves out any setting that only other jobs use. So that example has three jobs, since `joint` has no `omega`.
    """
    command_line_axes = _parse_axes(composer, overrides)
    jobs: dict[str, GridPoint] = {}
    unused_key_errors: dict[str, UnusedKey] = {}
    used_keys: set[str] = set()
    for job_overrides in _combinations(composer, command_line_axes):
        resolved, errors = _resolve_without_unused_keys(composer, job_overrides)
        unused_key_errors |= errors
        used_keys |= job_overrides.keys() - errors.keys()
        name = run_name(resolved.settings.config)
        if name not in jobs:
            jobs[name] = GridPoint(composer.job_folder(resolved, len(jobs)), resolved)
        elif not resolved.settings.probes.keys() <= jobs[name].resolved_config.settings.probes.keys():
            raise UserError(
                "Probes do not change a run's result, so they cannot be swept. List them all, as in probes=[cka,norms]."
            )

    for key in command_line_axes:
        if key in unused_key_errors and key not in used_keys:  # No job uses it, so it is a mistake.
            raise unused_key_errors[key]
    if len({job.name for job in jobs.values()}) < len(jobs):
        raise UserError("hydra.sweep.subdir gives several jobs the same folder. Make it depend on all swept settings.")
    return list(jobs.values())


def _combinations(composer: Composer, command_line_axes: Axes) -> Iterator[JobOverrides]:
    """Yield the overrides of every point of the grid.

    A named sweep (`experiment=...`) brings a grid of its own, whose axes the command line can replace. It may also list
    `sweep.variants`, which are sets of overrides that form no grid. Each point is yielded once for each variant that
    does not contradict the command line.
    """
    selecting_overrides = [
        values[0] for key, values in command_line_axes.items() if key.startswith(("experiment", "hydra"))
    ]
    named_sweep = composer.compose_options(Overrides(selecting_overrides))
    named_grid = named_sweep.hydra.hydra.sweeper.params or {}
    axes = _parse_axes(composer, [f"{key}={values}" for key, values in named_grid.items()]) | command_line_axes

    variants: list[JobOverrides] = []
    for line in named_sweep.values["sweep"]["variants"]:
        variant_axes = _parse_axes(composer, line.split())
        variants.append({key: values[0] for key, values in variant_axes.items()})

    for combination in product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        matching_variants = [
            variant
            for variant in variants
            if all(point[key] == variant[key] for key in variant if key in command_line_axes)
        ]
        if not matching_variants:
            yield point
        for variant in matching_variants:
            yield point | variant


def _parse_axes(composer: Composer, overrides: list[str]) -> Axes:
    """Split each override into one override for each of its values: `lr=1,2` gives `{"lr": ["lr=1", "lr=2"]}`."""
    axes = {}
    for override in map(composer.app.parse, overrides):
        if override.sweep == []:
            raise UserError(f"{override.line}: this matches no value.")
        if override.sweep and override.key.startswith("hydra"):
            raise UserError(
                f"{override.line}: Hydra's own settings cannot be swept. Put a value that has commas in quotes."
            )
        axes[override.key] = override.sweep or [override.line]
    return axes


def _resolve_without_unused_keys(
    composer: Composer, job_overrides: JobOverrides
) -> tuple[ResolvedConfig, dict[str, UnusedKey]]:
    """Resolve one job's config, leaving out the overrides that none of its components has a use for.

    Returns:
        The config, and by key the error that each of the omitted overrides had caused.
    """
    remaining = dict(job_overrides)
    errors: dict[str, UnusedKey] = {}
    while True:
        try:
            return resolve_run_config(composer, list(remaining.values())), errors
        except UnusedKey as error:
            if error.key not in remaining:
                raise
            errors[error.key] = error
            del remaining[error.key]
