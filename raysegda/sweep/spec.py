"""The sweep file, and the trials that it stands for."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raysegda.config.loading import (
    Settings,
    build,
    field_types,
    flatten,
    merge,
    read_yaml,
    unknown_keys,
    validate,
)
from raysegda.config.rules import why_unused
from raysegda.config.schema import Config
from raysegda.config.types import Section
from raysegda.errors import InputError, refuse

MAX_TRIALS = 10_000
BASELINE = "baseline"
NOTES = {
    "prn.threshold": "prn.threshold (τ2) acts only during warm-up, unless prn.noise_mask is off."
}


class Range(Section):
    low: float
    high: float
    log: bool = False


class Asha(Section):
    """Each rung keeps the best 1/reduction. The last is at 1/reduction of the steps."""

    reduction: Annotated[int, Field(ge=2, le=16)] = 2
    rungs: Annotated[int, Field(ge=0, le=8)] = 2

    def steps(self, total: int) -> list[int]:
        return [total // self.reduction**k for k in range(self.rungs, 0, -1)]


class Options(Section):
    """The keys beside base, settings and space. On the command line they begin with `sweep.`."""

    samples: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    seeds: Annotated[list[int], Field(min_length=1)] | None = None
    search_seed: Annotated[int, Field(ge=0)] = 0
    baseline: str | None = None
    asha: Asha = Asha()
    concurrent: Annotated[int, Field(ge=1)] | None = None


@dataclass(frozen=True)
class Trial:
    name: str
    values: Settings  # the swept keys; empty for the baseline
    config: Config
    rungs: list[int]  # the steps at which ASHA judges it


@dataclass(frozen=True)
class Sweep:
    name: str
    options: Options
    space: dict[str, Any]
    trials: list[Trial]

    @property
    def notes(self) -> list[str]:
        return [note for key, note in NOTES.items() if key in self.space]


def load_sweep(path: Path, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """An override of a swept key pins that key."""
    content = read_yaml(path)
    base, fixed, space = (content.pop(key, None) for key in ("base", "settings", "space"))
    if base is None or not isinstance(fixed, dict | None) or not isinstance(space, dict | None):
        raise InputError(
            f"{path} is not a sweep file. It needs `base`, a list of presets, and may have "
            "`settings` and `space`, each with `key: value` lines."
        )
    given = flatten(overrides or {})
    own = {k.removeprefix("sweep."): given.pop(k) for k in list(given) if k.startswith("sweep.")}
    if "seed" in given:
        own["seeds"] = [given["seed"]]
    options = build(Options, flatten(content) | own)
    space = {str(key): values for key, values in (space or {}).items() if key not in given}
    if "seed" in space:
        raise InputError(f"{path}: list seeds under `seeds`, not in `space`.")
    refuse(f"{path} has unknown keys:", unknown_keys(Config, [*space, *flatten(fixed or {})]))
    shared = merge(base if isinstance(base, list) else [base], path.parent)
    shared |= flatten(fixed or {}) | given

    seeds = list(dict.fromkeys(options.seeds or [shared.get("seed", 0)]))
    trials = []
    if options.baseline:
        settings = shared | merge([options.baseline], path.parent)
        for seed in seeds:
            config = build(Config, settings | {"seed": seed})
            trials.append(Trial(f"{BASELINE}-seed{seed}", {}, config, []))
    for number, values in enumerate(_points(path, space, options, MAX_TRIALS // len(seeds))):
        for seed in seeds:
            config = build(Config, shared | values | {"seed": seed})
            rungs = options.asha.steps(config.train.steps)
            trials.append(Trial(f"{number:03d}-seed{seed}", values, config, rungs))
    _check(path, space, trials)
    return Sweep(path.stem, options, space, trials)


def _points(path: Path, space: Settings, options: Options, limit: int) -> list[Settings]:
    """The whole grid, or `samples` distinct random draws."""
    axes = {key: _axis(path, key, values) for key, values in space.items()}
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    size = math.prod(map(len, lists)) if len(lists) == len(axes) else math.inf
    if size == math.inf and options.samples is None:
        raise InputError(f"{path} has a range in `space`. Add `samples: N`, the number of draws.")
    count = min(size, options.samples or size)
    if count > limit:
        raise InputError(f"{path} makes over {MAX_TRIALS:,} trials. Set `samples` to fewer.")
    if count == size:
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*lists)]
    rng, types = np.random.default_rng(options.search_seed), field_types(Config)
    points: dict[str, Settings] = {}
    for _ in range(100 * int(count)):
        point = {key: _draw(axis, types[key] is int, rng) for key, axis in axes.items()}
        points[repr(point)] = point
        if len(points) == count:
            return list(points.values())
    raise InputError(f"{path}: `space` has fewer than {count} distinct points. Lower `samples`.")


def _axis(path: Path, key: str, values: Any) -> list[Any] | Range:
    if isinstance(values, list) and values:
        return [value for index, value in enumerate(values) if value not in values[:index]]
    if isinstance(values, dict):
        axis = validate(Range, values, f"{key} of {path}")
        if axis.low < axis.high and (axis.low > 0 or not axis.log):
            return axis
    raise InputError(
        f"{path}: {key} needs a list of values, or {{low: A, high: B}} with A < B. "
        "With `log: true`, A must be above 0."
    )


def _draw(axis: list[Any] | Range, whole: bool, rng: np.random.Generator) -> Any:
    if isinstance(axis, list):
        return axis[rng.integers(len(axis))]
    share = rng.random()
    linear = axis.low + share * (axis.high - axis.low)
    value = axis.low * (axis.high / axis.low) ** share if axis.log else linear
    return round(value) if whole else min(max(float(f"{value:.4g}"), axis.low), axis.high)


def _check(path: Path, space: Settings, trials: list[Trial]) -> None:
    swept = [trial for trial in trials if not trial.name.startswith(BASELINE)]
    problems = []
    for key in space:
        reasons = [why_unused(trial.config, key) for trial in swept]
        if all(reasons):
            problems.append(f"{key} has no effect, as {reasons[0]}. Remove it, or change that.")
    for trial in swept:
        if trial.rungs and trial.rungs[0] <= trial.config.warmup_steps:
            problems.append(
                f"ASHA's first rung, step {trial.rungs[0]}, is not after warm-up. "
                "Raise train.steps, or lower sweep.asha.rungs."
            )
            break
    refuse(f"{path} cannot run:", problems)
