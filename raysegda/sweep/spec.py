"""The settings and trials that a sweep file stands for."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from raysegda.config.criteria import DEFAULT_LABEL_FREE, LABEL_FREE, Criterion
from raysegda.config.loading import Settings, build, merge
from raysegda.config.parts import idle_steps, uses_target, why_unused
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import InputError, refuse
from raysegda.sweep.file import MAX_TRIALS, SOURCE, VARIANT, Asha, Options, SweepFile, read_sweep

Role = Literal["swept", "baseline", "source"]
SOURCE_VARIANT = "source model"
RANDOM_BEFORE_OPTUNA = 6


@dataclass(frozen=True)
class Trial:
    name: str
    config: Config


@dataclass(frozen=True)
class Setting:
    """A row of the table: the trials that differ only in their seed."""

    name: str
    role: Role
    values: Settings  # of the swept keys
    configs: list[Config]

    @property
    def seeds(self) -> list[int]:
        return [config.seed for config in self.configs]

    @property
    def trials(self) -> list[Trial]:
        return [Trial(trial_name(self.name, config.seed), config) for config in self.configs]


def trial_name(setting: str, seed: int) -> str:
    return f"{setting}-seed{seed}"


@dataclass(frozen=True)
class Tuning:
    """Ray Tune's own objects. They take the place of the file's `asha` and `search`."""

    scheduler: Any = None
    search_alg: Any = None
    callbacks: Sequence[Any] = ()


@dataclass(frozen=True)
class Rungs:
    asha: Asha = field(default_factory=Asha)
    first_effective_step: int = 0  # of the swept keys

    def of(self, config: Config) -> dict[int, int]:
        """By step, each fair rung's budget in first rungs. Fair is after warm-up, once keys act."""
        reduction, count = self.asha.reduction, self.asha.rungs
        rungs = {config.train.steps // reduction ** (count - k): reduction**k for k in range(count)}
        earliest = max(config.warmup_steps, self.first_effective_step)
        return {step: budget for step, budget in rungs.items() if step > earliest}


@dataclass(frozen=True)
class Sweep:
    file: SweepFile
    tuning: Tuning
    planned: list[Setting]
    proposals: int  # further settings that a searcher chooses as the sweep runs
    examples: list[Setting]  # of the space, for the checks. Without a searcher they are planned.

    @property
    def options(self) -> Options:
        return self.file.options

    @property
    def keys(self) -> list[str]:
        return list(self.file.space.axes)

    @cached_property
    def swept(self) -> list[Setting]:
        return [setting for setting in self.planned if setting.role == "swept"]

    @property
    def trials(self) -> list[Trial]:
        return [trial for setting in self.planned for trial in setting.trials]

    @property
    def run_count(self) -> int:
        return len(self.trials) + self.proposals * len(self.examples[0].configs)

    @property
    def criterion(self) -> Criterion:
        if self.options.select != AUTO:
            return self.options.select
        data = self.examples[0].configs[0].data
        return "miou" if data.val or data.benchmark else DEFAULT_LABEL_FREE

    @property
    def notes(self) -> list[str]:
        notes = list(self.file.notes)
        if self.options.asha.rungs and not any(map(self.rungs, self.examples)):
            notes.append("ASHA stops nothing: no rung comes after the settings begin to act.")
        return notes

    def setting(self, name: str, values: Settings) -> Setting:
        return Setting(name, "swept", values, _per_seed(self.file, self.file.settings(values)))

    def source_of(self, config: Config) -> Setting | None:
        """The stage that trains its model.init."""
        if not (config.model.init or "").startswith(SOURCE):
            return None
        name, benchmark = str(config.model.init).removeprefix(SOURCE), config.data.benchmark
        settings = self.file.source_settings(name, benchmark)
        values = {
            VARIANT: SOURCE_VARIANT,
            "model.init": config.model.init,
            "data.benchmark": benchmark,
        }
        title = "-".join(filter(None, ["source", name, benchmark]))
        return Setting(title, "source", values, [build(Config, settings)])

    def rungs(self, setting: Setting) -> list[int]:
        """As far as they can be told without the data."""
        return list(self._rungs.of(setting.configs[0])) if setting.role == "swept" else []

    @cached_property
    def _rungs(self) -> Rungs:
        return self.fair_rungs([setting.configs[0] for setting in self.examples])

    def fair_rungs(self, configs: list[Config]) -> Rungs:
        """The idlest value of a key differs from the others once the next idlest has acted."""
        steps = [0]
        for key in set(self.keys) - {VARIANT}:
            idle = {repr(attrgetter(key)(config)): idle_steps(config, key) for config in configs}
            steps += sorted(idle.values())[-2:-1]
        return Rungs(self.options.asha, max(steps))

    def published(self, setting: Setting) -> dict[str, Any] | None:
        published = self.file.layout.published
        for figure in published.figures if published and self.file.as_published else []:
            where = figure.model_extra or {}
            of_source = where.get(VARIANT) == SOURCE_VARIANT
            if of_source == (setting.role == "source") and where.items() <= setting.values.items():
                return {"miou": figure.miou, "iou": figure.iou}
        return None


def load_sweep(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    presets: Sequence[str] = (),
    name: str | None = None,
    tuning: Tuning = Tuning(),
) -> Sweep:
    """`source` is a file, a packaged sweep's name or a file's content. `name` titles the report."""
    no_asha = {"sweep.asha.rungs": 0} if tuning.scheduler else {}
    file = read_sweep(source, {**(overrides or {}), **no_asha}, presets)
    file = replace(file, path=file.path.with_stem(name)) if name else file
    points, count = _points(file, bool(tuning.search_alg) or file.options.search == "optuna")
    empty = Sweep(file, tuning, [], 0, [])
    swept = [empty.setting(f"{number:03d}", values) for number, values in enumerate(points)]
    starts = {(c.model.init, c.data.benchmark): c for c in (s.configs[0] for s in swept)}
    sources = [stage for config in starts.values() if (stage := empty.source_of(config))]
    baseline = []
    if file.options.baseline:
        settings = file.settings({}) | merge([file.options.baseline], file.path.parent)
        baseline = [Setting("baseline", "baseline", {}, _per_seed(file, settings))]
    chosen = [] if tuning.search_alg else swept
    sweep = Sweep(file, tuning, [*sources, *baseline, *chosen], count - len(chosen), swept)
    _check(sweep)
    return sweep


def _per_seed(file: SweepFile, settings: Settings) -> list[Config]:
    """Every setting has the same seeds, and so the same crops and draws: its scores are paired."""
    seeds = dict.fromkeys(file.options.seeds or [settings.get("seed", 0)])
    return [build(Config, settings | {"seed": seed}) for seed in seeds]


def _points(file: SweepFile, searched: bool) -> tuple[list[Settings], int]:
    """Those that are known before any has run, and how many there will be."""
    options, size = file.options, file.space.size
    if options.samples is None and (size == math.inf or options.search == "optuna"):
        raise InputError(
            f"{file.path} has a range in `space`, or searches with Optuna. Add `samples: N`, the "
            "number of settings to try."
        )
    count = min(size, options.samples or size)
    if count * len(options.seeds or [0]) > MAX_TRIALS:
        raise InputError(f"{file.path} makes over {MAX_TRIALS:,} trials. Set `samples` to fewer.")
    if count == size:
        first_point, *others = file.space.grid()
        if options.asha.rungs:
            # ASHA stops no trial that beats those before it, and grids often improve in order.
            random.Random(options.search_seed).shuffle(others)
        return [first_point, *others], int(count)
    draws = file.space.draws(int(count), options.search_seed)
    return draws[:RANDOM_BEFORE_OPTUNA] if searched else draws, len(draws)


def check_axes_act(sweep: Sweep, configs: list[Config]) -> None:
    problems = []
    for key, axis in sweep.file.space.axes.items():
        reasons = [why_unused(config, key) for config in configs]
        if configs and all(reasons) and not (isinstance(axis, list) and len(axis) == 1):
            problems.append(f"{key} has no effect, as {reasons[0]}. Remove it, or change that.")
    refuse(f"{sweep.file.path} cannot run:", problems)


def _check(sweep: Sweep) -> None:
    problems, configs = [], [setting.configs[0] for setting in sweep.examples]
    check_axes_act(sweep, configs)
    # Every value is checked now, also those that only a later proposal would reach.
    for key, axis in sweep.file.space.axes.items() if sweep.proposals else []:
        for value in axis if isinstance(axis, list) else []:
            sweep.setting("", sweep.examples[0].values | {key: value})
    if len({c.train.workers for c in [*configs, *(t.config for t in sweep.trials)]}) > 1:
        problems.append("train.workers differs between trials. Set it once for all of them.")
    if sweep.criterion in LABEL_FREE and not any(uses_target(c) or c.data.target for c in configs):
        problems.append("Without a target there is nothing to score. Set data.val=DIR.")
    if sweep.criterion == "source" and not all(config.supervised for config in configs):
        problems.append("`select: source` needs source data. Choose another criterion.")
    refuse(f"{sweep.file.path} cannot run:", problems)
