"""Expand a sweep's overrides into its distinct jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from mindgap.config.composer import Composer
from mindgap.config.keys import UnusedKey
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.run.init_from import resolve_run_config
from mindgap.store.identity import INCIDENTAL_SETTINGS, is_under_any, run_name
from mindgap.support.console import notice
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
    _refuse_incidental_axes(command_line_axes)
    named_axes, variants = _read_named_sweep(composer, command_line_axes)
    variants = _select_variants(composer, variants, command_line_axes)
    jobs: dict[str, GridPoint] = {}
    unused_key_errors: dict[str, UnusedKey] = {}
    used_keys: set[str] = set()
    used_overrides: set[str] = set()
    for job_overrides in _combinations(composer, named_axes | command_line_axes, variants, command_line_axes):
        resolved, errors = _resolve_without_unused_keys(composer, job_overrides)
        unused_key_errors |= errors
        used_keys |= job_overrides.keys() - errors.keys()
        used_overrides |= {line for key, line in job_overrides.items() if key not in errors}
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
    for variant in variants:
        for key, line in variant.items():
            if key in unused_key_errors and line not in used_overrides and key not in command_line_axes:
                raise UserError(f"The sweep's variant `{_as_line(variant)}` cannot run. {unused_key_errors[key]}")
    if len({job.name for job in jobs.values()}) < len(jobs):
        raise UserError("hydra.sweep.subdir gives several jobs the same folder. Make it depend on all swept settings.")
    return list(jobs.values())


def _refuse_incidental_axes(axes: Axes) -> None:
    """Raise if a setting that is no part of a run's identity has several values. Its jobs would merge into one."""
    for key, lines in axes.items():
        # The two exceptions decide other settings, and probes have a message of their own.
        is_exempt = key in ("recipe", "benchmark.resnet_width", "probes")
        if len(set(lines)) > 1 and is_under_any(key, INCIDENTAL_SETTINGS) and not is_exempt:
            raise UserError(f"{key} does not tell one run from another, so it cannot be swept. Give one value.")


def _read_named_sweep(composer: Composer, command_line_axes: Axes) -> tuple[Axes, list[JobOverrides]]:
    """Return the grid and the variants that the config files give, as those of `experiment=...` do.

    The variants, from `sweep.variants`, are sets of overrides that form no grid.
    """
    selecting_overrides = [
        values[0] for key, values in command_line_axes.items() if key.startswith(("experiment", "hydra"))
    ]
    named_sweep = composer.compose_options(Overrides(selecting_overrides))
    named_grid = named_sweep.hydra.hydra.sweeper.params or {}
    axes = _parse_axes(composer, [f"{key}={values}" for key, values in named_grid.items()])

    lines = named_sweep.values["sweep"]["variants"]
    if "sweep.variants" in command_line_axes:
        lines = composer.app.parse_value(command_line_axes["sweep.variants"][0]) or []
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UserError(f"sweep.variants={lines}: give a list of lines, such as ['strategy=er lr=0.1'].")
    variants = []
    for line in lines:
        variant_axes = _parse_axes(composer, line.split())
        if any(len(values) > 1 for values in variant_axes.values()):
            raise UserError(f"sweep.variants: `{line}` has several values for one key. Write a variant for each.")
        variants.append({key: values[0] for key, values in variant_axes.items()})
    return axes, variants


def _select_variants(composer: Composer, variants: list[JobOverrides], typed: Axes) -> list[JobOverrides]:
    """Return the variants that the command line selects, and tell the user which ones it leaves out.

    A key selects if every variant sets it, as `strategy` usually does. Any other typed value applies to all the
    variants, so it is an error if one of them has another value. So is a value that no variant has, except that a
    further strategy joins the sweep.
    """
    selected = variants
    remaining_keys = list(typed)
    while selectors := [key for key in remaining_keys if all(key in variant for variant in selected)]:
        key = "strategy" if "strategy" in selectors else selectors[0]
        remaining_keys.remove(key)
        matching = [variant for variant in selected if _is_among(composer, variant[key], typed[key])]
        if selected and not matching and key != "strategy":
            raise _contradiction(typed[key], selected[0])
        selected = matching

    for variant in selected:
        for key in remaining_keys:
            if key in variant and not _is_among(composer, variant[key], typed[key]):
                raise _contradiction(typed[key], variant)
    if left_out := [_as_line(variant) for variant in variants if variant not in selected]:
        notice(f"The command line leaves out these variants of the sweep: {'; '.join(left_out)}.")
    return selected


def _is_among(composer: Composer, override: str, others: list[str]) -> bool:
    """Return whether an override has the value of one of the others, however it is spelt, as 0.1 and 1e-1 are."""
    return composer.app.parse_value(override) in map(composer.app.parse_value, others)


def _as_line(overrides: JobOverrides) -> str:
    return " ".join(overrides.values())


def _contradiction(typed_values: list[str], variant: JobOverrides) -> UserError:
    """Return the error for a value on the command line that a variant does not allow."""
    return UserError(
        f"{typed_values[0]} contradicts the sweep's variant `{_as_line(variant)}`. Leave it out, select other "
        "variants with strategy=..., or add sweep.variants=[] to run without them."
    )


def _combinations(composer: Composer, axes: Axes, variants: list[JobOverrides], typed: Axes) -> Iterator[JobOverrides]:
    """Yield the overrides of every job: each point of the grid, once for each variant that has its `typed` values."""
    for combination in product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        matching_variants = [
            variant
            for variant in variants
            if all(_is_among(composer, point[key], [variant[key]]) for key in variant if key in typed)
        ]
        for variant in matching_variants:
            yield point | variant
        if matching_variants:
            continue
        if "strategy" not in point and any("strategy" in variant for variant in variants):
            raise UserError(
                f"No variant of the sweep has the values of `{_as_line(point)}`, so that job has no strategy. "
                "Add strategy=..., or leave those values out."
            )
        yield point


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
