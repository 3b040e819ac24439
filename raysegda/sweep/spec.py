"""The settings and trials that a sweep file stands for."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from raysegda.config.criteria import DEFAULT_LABEL_FREE, Criterion
from raysegda.config.loading import Settings, build, merge
from raysegda.config.onset import idle_steps
from raysegda.config.rules import why_unused
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import InputError, refuse
from raysegda.sweep.file import MAX_TRIALS, SOURCE, VARIANT, Options, SweepFile, read_sweep
from raysegda.sweep.space import RANDOM_BEFORE_OPTUNA

Role = Literal["swept", "baseline", "source"]
SOURCE_VARIANT = "source model"
NOTES = {
    "prn.threshold": "prn.threshold (τ2) acts only during warm-up, unless prn.noise_mask is off."
}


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
    def trials(self) -> list[Trial]:
        return [Trial(trial_name(self.name, config.seed), config) for config in self.configs]


def trial_name(setting: str, seed: int) -> str:
    return f"{setting}-seed{seed}"


@dataclass(frozen=True)
class Sweep:
    file: SweepFile
    planned: list[Setting]
    proposals: int  # further settings that Optuna chooses as the sweep runs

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
    def job_count(self) -> int:
        """How many can run at once: under ASHA, a setting's seeds take turns."""
        jobs = sum(1 if self.rungs(setting) else len(setting.configs) for setting in self.planned)
        return jobs + self.proposals

    @property
    def criterion(self) -> Criterion:
        if self.options.select != AUTO:
            return self.options.select
        data = self.swept[0].configs[0].data
        return "miou" if data.val or data.benchmark else DEFAULT_LABEL_FREE

    @property
    def notes(self) -> list[str]:
        notes = [*self.file.notes, *(note for key, note in NOTES.items() if key in self.keys)]
        if self.options.asha.rungs and not any(map(self.rungs, self.swept)):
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

    def rungs(self, setting: Setting) -> dict[int, int]:
        """The step of each rung that comes after warm-up, and after the swept keys begin to act."""
        config = setting.configs[0]
        steps = self.options.asha.steps(config.train.steps) if setting.role == "swept" else []
        earliest = max(config.warmup_steps, self._onset)
        return {rung: step for rung, step in enumerate(steps) if step > earliest}

    @cached_property
    def _onset(self) -> int:
        """The idlest value of a key differs from the others once the next idlest has acted."""
        onsets = [0]
        for key in self.keys:
            idle = {repr(s.values[key]): idle_steps(s.configs[0], key) for s in self.swept}
            onsets += sorted(idle.values())[-2:-1]
        return max(onsets)

    def published(self, setting: Setting) -> dict[str, Any] | None:
        published = self.file.layout.published
        for figure in published.figures if published and self.file.as_published else []:
            where = {
                k: str(v) if k == VARIANT else v for k, v in (figure.model_extra or {}).items()
            }
            of_source = where.get(VARIANT) == SOURCE_VARIANT
            if of_source == (setting.role == "source") and where.items() <= setting.values.items():
                return {"miou": figure.miou, "iou": figure.iou}
        return None


def load_sweep(
    path: Path, overrides: Mapping[str, Any] | None = None, presets: Sequence[str] = ()
) -> Sweep:
    file = read_sweep(path, overrides or {}, presets)
    points, proposals = _points(file)
    empty = Sweep(file, [], proposals)
    swept = [empty.setting(f"{number:03d}", values) for number, values in enumerate(points)]
    sources = {s.name: s for setting in swept if (s := empty.source_of(setting.configs[0]))}
    baseline = []
    if file.options.baseline:
        settings = file.settings({}) | merge([file.options.baseline], path.parent)
        baseline = [Setting("baseline", "baseline", {}, _per_seed(file, settings))]
    sweep = replace(empty, planned=[*sources.values(), *baseline, *swept])
    _check(sweep)
    return sweep


def _per_seed(file: SweepFile, settings: Settings) -> list[Config]:
    """Every setting has the same seeds, and so the same crops and draws: its scores are paired."""
    seeds = dict.fromkeys(file.options.seeds or [settings.get("seed", 0)])
    return [build(Config, settings | {"seed": seed}) for seed in seeds]


def _points(file: SweepFile) -> tuple[list[Settings], int]:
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
        return [first_point, *others], 0
    draws = file.space.draws(int(count), options.search_seed)
    first = draws[:RANDOM_BEFORE_OPTUNA] if options.search == "optuna" else draws
    return first, len(draws) - len(first)


def _check(sweep: Sweep) -> None:
    problems, configs = [], [setting.configs[0] for setting in sweep.swept]
    for key, axis in sweep.file.space.axes.items():
        reasons = [why_unused(config, key) for config in configs]
        if all(reasons) and not (isinstance(axis, list) and len(axis) == 1):
            problems.append(f"{key} has no effect, as {reasons[0]}. Remove it, or change that.")
        # Every value is checked now, also those that only a later proposal would reach.
        for value in axis if isinstance(axis, list) and sweep.proposals else []:
            sweep.setting("", sweep.swept[0].values | {key: value})
    if len({trial.config.train.workers for trial in sweep.trials}) > 1:
        problems.append("train.workers differs between trials. Set it once for all of them.")
    if sweep.criterion != "miou" and not any(config.uses_target for config in configs):
        problems.append("Without a target there is nothing to score. Set data.val=DIR.")
    if sweep.criterion == "source" and not all(config.source.enabled for config in configs):
        problems.append("`select: source` needs source data. Choose another criterion.")
    refuse(f"{sweep.file.path} cannot run:", problems)
