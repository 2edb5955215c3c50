"""From a sweep's overrides to its distinct jobs."""

from dataclasses import dataclass
from itertools import product

from mindgap.config.composer import Composer, Overrides, ResolvedConfig, UnusedKey
from mindgap.run.init_from import request_run
from mindgap.store.identity import run_name
from mindgap.support.errors import UserError

Choice = dict[str, str]  # a job's overrides, by key


@dataclass(frozen=True)
class GridPoint:
    name: str  # its folder within the sweep's
    request: ResolvedConfig


def expand(composer: Composer, overrides: list[str]) -> list[GridPoint]:
    """The command line's grid within the named sweep's, if there is one. A job leaves out a setting that only other
    jobs use, so `strategy=joint,lpr omega=0.1,1` runs `joint` once."""
    typed = _axes(composer, overrides)
    named = composer.composition(
        Overrides([v[0] for key, v in typed.items() if key.startswith(("experiment", "hydra"))])
    )
    grid = named.hydra.hydra.sweeper.params or {}
    axes = _axes(composer, [f"{key}={value}" for key, value in grid.items()]) | typed
    cases = named.values["sweep"]["variants"]
    variants = [{key: values[0] for key, values in _axes(composer, text.split()).items()} for text in cases]
    jobs: dict[str, GridPoint] = {}
    unused: dict[str, UnusedKey] = {}
    used: set[str] = set()
    for values in product(*axes.values()):
        choice = dict(zip(axes, values, strict=True))
        agreeing = [v for v in variants if all(choice[key] == v[key] for key in v.keys() & typed.keys())]
        for variant in agreeing or [{}]:
            kept, request = _request_what_applies(composer, choice | variant, unused)
            used |= kept.keys()
            name = run_name(request.settings.config)
            if name not in jobs:
                jobs[name] = GridPoint(composer.job_folder(request, len(jobs)), request)
            elif not request.settings.probes.keys() <= jobs[name].request.settings.probes.keys():
                raise UserError("probes change no result, so they make no sweep. List them all, as probes=[cka,norms].")
    for key in (unused.keys() & typed.keys()) - used:
        raise unused[key]
    if len({job.name for job in jobs.values()}) < len(jobs):
        raise UserError("hydra.sweep.subdir gives several jobs the same folder.")
    return list(jobs.values())


def _axes(composer: Composer, overrides: list[str]) -> dict[str, list[str]]:
    axes = {}
    for key, line, _, sweep in map(composer.app.parse, overrides):
        if sweep == []:
            raise UserError(f"{line}: this matches no value.")
        if sweep and key.startswith("hydra"):
            raise UserError(f"{line}: Hydra's own settings cannot be swept. Put a value that has commas in quotes.")
        axes[key] = sweep or [line]
    return axes


def _request_what_applies(
    composer: Composer, choice: Choice, unused: dict[str, UnusedKey]
) -> tuple[Choice, ResolvedConfig]:
    try:
        return choice, request_run(composer, list(choice.values()))
    except UnusedKey as error:
        if error.key not in choice:
            raise
        unused[error.key] = error
        return _request_what_applies(composer, {k: v for k, v in choice.items() if k != error.key}, unused)
