"""`sweep` and `report`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.jobs import submit
from raysegda.cli.options import Detach, Register, configs_and_overrides
from raysegda.cli.table import print_table
from raysegda.cli.tracking import print_registration
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.api import SweepOutcome
    from raysegda.sweep.spec import Sweep


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="A YAML file, or a packaged sweep: prn-table3.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG ...] [KEY=VALUE ...]", help="For every trial."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the results go.")] = None,
    register: Register = None,
    detach: Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the trials.")] = False,
) -> None:
    """Fill a table, or search settings with ASHA. The same command continues the sweep."""
    presets, settings = configs_and_overrides(arguments or [])
    if dry_run:
        print_plan(api.plan_sweep(file, settings, presets))
    elif out is None:
        raise InputError("Add --out DIR, or --dry-run to list the trials.")
    elif detach:
        api.plan_sweep(file, settings, presets)
        submit("sweep", [file, *presets], arguments or [], out, register)
    else:
        import raysegda.runtime.preload  # noqa: F401

        conclude(api.sweep(file, settings, presets, out=out, register=register))


@app.command()
def report(directory: Annotated[str, typer.Argument(help="The --out of a sweep.")]) -> None:
    """Write a sweep's tables and report, also while it runs."""
    print_sweep(api.report(directory))


def conclude(outcome: api.SweepOutcome) -> None:
    print_sweep(outcome)
    if any(trial.progress.status == "failed" for trial in outcome.state.trials):
        raise typer.Exit(1)


def print_plan(planned: Sweep) -> None:
    from raysegda.config.criteria import describe

    rows = [["setting", *planned.keys, "seeds", "steps", "judged at steps", "published"]]
    for setting in planned.planned:
        values = ["" if (v := setting.values.get(key)) is None else str(v) for key in planned.keys]
        seeds = ", ".join(map(str, setting.seeds))
        rungs = ", ".join(map(str, planned.rungs(setting)))
        published = str((planned.published(setting) or {}).get("miou", ""))
        rows.append(
            [setting.name, *values, seeds, str(setting.configs[0].train.steps), rungs, published]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    print_table(list(zip(*filled, strict=True)))
    proposed = planned.proposals * planned.examples[0].configs
    configs = [trial.config for trial in planned.trials] + proposed
    if planned.proposals:
        print(f"Optuna proposes {planned.proposals} more settings as the sweep runs.")
    print(f"{len(configs):,} trials, {sum(c.train.steps for c in configs):,} steps at most.")
    workers = configs[0].train.workers
    at_once = min(len(configs), planned.options.concurrent or len(configs))
    print(
        f"Each takes {workers} worker(s), with a GPU each if there are GPUs. "
        f"Up to {at_once} run at once, on up to {at_once * workers} GPUs."
    )
    print(f"Chosen by {describe(planned.criterion)}.", *planned.notes)


def print_sweep(outcome: SweepOutcome) -> None:
    from raysegda.report.tables import best_score, settings_table

    state = outcome.state
    print_table(settings_table(state).rows)
    for note in state.notes:
        print(note)
    for trial in state.trials:
        if trial.progress.status == "failed":
            reason = trial.run.error.read_bytes().decode().strip().rpartition("\n")[2]
            print(f"Trial {trial.name} failed: {reason} See {trial.run.error}")
    if inherited := sum(trial.inherited for trial in state.trials):
        print(f"Computed {state.steps_taken:,} steps, and took {inherited:,} over from equal runs.")
    if best := state.best:
        print(f"Best: {best.name}, {best_score(state, best)}, chosen by {state.chosen_by}.")
    elif not state.ranked:
        print("No trial has finished with a usable model.")
    for caveat in state.caveats:
        print(caveat)
    print_registration(outcome.registration)
    print(f"Report: {outcome.report}")
