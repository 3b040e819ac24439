"""Planning, running and reporting sweeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.api.arguments import PathLike, local
from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from ray.tune import Callback, ResultGrid
    from ray.tune.schedulers import TrialScheduler
    from ray.tune.search import BasicVariantGenerator, Searcher

    from raysegda.sweep.directory import SweepDirectory
    from raysegda.sweep.launch import Chooser
    from raysegda.sweep.spec import Sweep
    from raysegda.sweep.state import SweepState
    from raysegda.tracking.registry import Registration


@dataclass(frozen=True)
class SweepOutcome:
    state: SweepState
    report: Path
    registration: Registration | None
    _directory: SweepDirectory = field(repr=False, compare=False)
    _results: ResultGrid | None = field(default=None, repr=False, compare=False)

    @cached_property
    def results(self) -> ResultGrid:
        """A result for each setting. If nothing was trained, Tune first replays the directory."""
        from raysegda.sweep.tuning import replay

        return replay(self._directory) if self._results is None else self._results


def plan_sweep(
    file: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    presets: Sequence[str] = (),
) -> Sweep:
    """The trials that `sweep` would run. Needs no data and no cluster."""
    from raysegda.sweep.spec import load_sweep

    return load_sweep(_source(file), overrides, presets)


def sweep(
    file: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    presets: Sequence[str] = (),
    *,
    out: PathLike,
    register: str | None = None,
    scheduler: TrialScheduler | None = None,
    search_alg: Searcher | BasicVariantGenerator | None = None,
    callbacks: Sequence[Callback] | None = None,
) -> SweepOutcome:
    """Run a sweep, or continue it, and register a seed of its best setting.

    `file` is a YAML file, the name of a packaged sweep, or a dict with a file's keys.
    `presets`, such as `laptop`, and `overrides` apply to every trial.
    `scheduler` and `search_alg` replace the file's `asha` and `search`. Unless they have a metric,
    they maximise `score`: the mean over a setting's seeds of what the sweep selects by.
    Failed trials do not raise: look at the outcome's `results.errors` or `state.trials`.
    """
    from raysegda.sweep.spec import Tuning, load_sweep

    tuning = Tuning(scheduler, search_alg, tuple(callbacks or ()))
    return run_planned(load_sweep(_source(file), overrides, presets, tuning=tuning), out, register)


def run_planned(
    planned: Sweep, out: PathLike, register: str | None = None, choose: Chooser | None = None
) -> SweepOutcome:
    """`choose` names the winner by a rule of its own, once the trials are over."""
    from raysegda.report.sweep import write_report
    from raysegda.sweep.directory import REPORT_FILE, SweepDirectory
    from raysegda.sweep.launch import run_sweep

    directory = SweepDirectory(locate(out))
    state, registration, results = run_sweep(planned, directory, register, write_report, choose)
    return SweepOutcome(state, directory.path / REPORT_FILE, registration, directory, results)


def report(directory: PathLike) -> SweepOutcome:
    """Write the tables and report.html of a sweep, be it running, broken off or done."""
    from raysegda.report.sweep import write_report
    from raysegda.sweep.directory import REPORT_FILE, SweepDirectory

    stored = SweepDirectory(locate(directory))
    return SweepOutcome(write_report(stored), stored.path / REPORT_FILE, None, stored)


def _source(file: PathLike | Mapping[str, Any]) -> Path | Mapping[str, Any]:
    return file if isinstance(file, Mapping) else local(file)
