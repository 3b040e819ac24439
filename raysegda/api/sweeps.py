"""Planning, running and reporting sweeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.sweep.spec import Sweep
    from raysegda.sweep.state import SweepState
    from raysegda.tracking.registry import Registration
from raysegda.api.arguments import PathLike, local


@dataclass(frozen=True)
class SweepOutcome:
    state: SweepState
    report: Path
    registration: Registration | None


def plan_sweep(
    file: PathLike, overrides: Mapping[str, Any] | None = None, presets: Sequence[str] = ()
) -> Sweep:
    """The trials that `sweep` would run. Needs no data and no cluster."""
    from raysegda.sweep.spec import load_sweep

    return load_sweep(local(file), overrides, presets)


def sweep(
    file: PathLike,
    overrides: Mapping[str, Any] | None = None,
    presets: Sequence[str] = (),
    *,
    out: PathLike,
    register: str | None = None,
) -> SweepOutcome:
    """Run the sweep in `file`, or continue it, and register its best finished trial.

    `presets`, such as `laptop`, and `overrides` apply to every trial.
    Failed trials do not raise: look at the statuses in the outcome's `state.trials`.
    """
    planned = plan_sweep(file, overrides, presets)

    from raysegda.report.sweep import write_report
    from raysegda.sweep.directory import REPORT_FILE
    from raysegda.sweep.launch import run_sweep

    state, registration = run_sweep(planned, locate(out), register, write_report)
    return SweepOutcome(state, locate(out) / REPORT_FILE, registration)


def report(directory: PathLike) -> SweepOutcome:
    """Write the tables and report.html of a sweep, be it running, broken off or done."""
    from raysegda.report.sweep import write_report
    from raysegda.sweep.directory import REPORT_FILE, SweepDirectory

    path = locate(directory)
    return SweepOutcome(write_report(SweepDirectory(path)), path / REPORT_FILE, None)
