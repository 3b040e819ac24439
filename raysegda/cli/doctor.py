"""`doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import configs_and_overrides
from raysegda.cli.table import print_table

if TYPE_CHECKING:
    from raysegda.doctor.findings import Check, Diagnosis, NodeReport


@app.command()
def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG ...] [KEY=VALUE ...]", help="As for train, or for sweep."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="When to give up on compiling.")] = 2,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a record for a bug report.")
    ] = False,
) -> None:
    """Check this machine or cluster, and say how long a run or sweep will take."""
    import raysegda.runtime.preload  # noqa: F401

    found = api.doctor(*configs_and_overrides(arguments or []), minutes=minutes)
    if as_json:
        print(json.dumps({"ok": found.ok} | asdict(found), indent=2))
    else:
        print_diagnosis(found)
    if not found.ok:
        raise typer.Exit(1)


def print_diagnosis(found: Diagnosis) -> None:
    print(f"raysegda {found.version}, for {found.subject}.", *found.notes)
    _print_checks(found.checks)
    for node in found.nodes:
        cores, gpus = (node.resources.get(kind, 0) for kind in ("CPU", "GPU"))
        print(f"\n{node.count} × node of {cores:g} CPUs and {gpus:g} GPUs")
        print(", ".join(f"{name} {value}" for name, value in node.facts.items() if value))
        _print_checks(node.checks)
        if node.estimate_seconds:
            _print_timings(node, found.trials)


def _print_checks(checks: list[Check]) -> None:
    for check in checks:
        print(f"{check.status:<8} {check.name:<9} {check.detail}")


def _print_timings(node: NodeReport, trials: int) -> None:
    rows = [["mode", "step", "peak", "in all"]]
    for mode in node.modes:
        if mode.step_seconds and mode.total_seconds:
            figures = f"{mode.step_seconds:.3f} s", f"{mode.peak_gb:.1f} GB"
            rows.append([mode.name, *figures, duration(mode.total_seconds)])
    print()
    print_table(rows)
    for mode in node.modes[1:]:
        print(f"{mode.name}: {mode.note}")
    if node.recommended:
        print(f"Recommended: {node.recommended}")
    what = "The run" if trials == 1 else f"{trials:,} trials, {node.trials_at_once} at once,"
    parts = sorted(node.estimate_parts.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts if seconds >= 1)
    print(f"{what} will take about {duration(node.estimate_seconds or 0)}: {shares}.")
    place = "in a node's memory" if node.device == "CPU" else f"on one {node.device}"
    print(f"Trials that fit {place}: {node.trials_that_fit}.")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
