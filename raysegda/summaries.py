"""What each command prints when it is done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from raysegda.api import Predictions, SweepOutcome, TrainOutcome
    from raysegda.data.dataset import Dataset
    from raysegda.engine.evaluation import Scores
    from raysegda.sweep.spec import Sweep
    from raysegda.tracking.registry import Registration


def dataset(prepared: Dataset) -> None:
    from raysegda.data.overview import overview
    from raysegda.data.preparation import CONTACT_SHEET

    found = overview(prepared)
    print(*found.lines, f"Look at {prepared.location}/{CONTACT_SHEET}", sep="\n")
    if found.shares:
        shares = [(name, f"{share:.2%}") for name, share in found.shares.items()]
        _table([("class", "share of labelled pixels"), *shares])


def run(outcome: TrainOutcome, out: str) -> None:
    result = outcome.result
    score = (
        ", unscored as there is no data.val"
        if result.miou is None
        else f", mIoU {result.miou:.2f} on data.val"
    )
    print(f"Finished {result.steps} steps{score}. The model is in {out}")
    _registration(outcome.registration)


def plan(planned: Sweep) -> None:
    from raysegda.config.criteria import describe

    rows = [["setting", *planned.keys, "seeds", "steps", "judged at steps", "published"]]
    for setting in planned.planned:
        values = ["" if (v := setting.values.get(key)) is None else str(v) for key in planned.keys]
        seeds = ", ".join(str(config.seed) for config in setting.configs)
        rungs = ", ".join(map(str, planned.rungs(setting).values()))
        published = str((planned.published(setting) or {}).get("miou", ""))
        rows.append(
            [setting.name, *values, seeds, str(setting.configs[0].train.steps), rungs, published]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    _table(list(zip(*filled, strict=True)))
    configs = [trial.config for trial in planned.trials] + planned.proposals * planned.swept[
        0
    ].configs
    if planned.proposals:
        print(f"Optuna proposes {planned.proposals} more settings as the sweep runs.")
    print(f"{len(configs):,} trials, {sum(c.train.steps for c in configs):,} steps at most.")
    workers, at_once = (
        configs[0].train.workers,
        min(planned.job_count, planned.options.concurrent or 10**9),
    )
    print(
        f"Each takes {workers} worker(s), with a GPU each if there are GPUs. "
        f"Up to {at_once} run at once, on up to {at_once * workers} GPUs."
    )
    print(f"Chosen by {describe(planned.criterion)}.", *planned.notes)


def sweep(outcome: SweepOutcome) -> None:
    from raysegda.sweep.tables import score_name, settings_table

    state = outcome.state
    _table(settings_table(state).rows)
    for note in state.notes:
        print(note)
    for trial in state.trials:
        if trial.standing.status == "failed":
            reason = trial.run.error.read_bytes().decode().strip().rpartition("\n")[2]
            print(f"Trial {trial.name} failed: {reason} See {trial.run.error}")
    if inherited := sum(trial.inherited for trial in state.trials):
        print(f"Computed {state.steps_taken:,} steps, and took {inherited:,} over from equal runs.")
    if best := state.best:
        score = f"{score_name(state)} {best.score(state.shown):.2f}"
        print(f"Best: {best.name}, {score}, chosen by {state.chosen_by}.")
    elif not state.ranked:
        print("No trial has finished with a usable model.")
    _registration(outcome.registration)
    print(f"Report: {outcome.report}")


def scores(result: Scores) -> None:
    columns = {"IoU": result, **result.conditions}
    rows = [
        (name, *(_score(column.iou[name]) for column in columns.values())) for name in result.iou
    ]
    rows.append(("mIoU", *(_score(column.miou) for column in columns.values())))
    rows.append(("images", *(str(column.count) for column in columns.values())))
    _table([("class", *columns), *rows])
    scored = len(result.iou) - len(result.left_out)
    print(f"mIoU {result.miou:.2f} over {scored} classes, {result.count} images of {result.split}")
    if absent := [name for name in result.left_out if result.iou[name] is None]:
        print(f"Left out, as neither labelled nor predicted: {', '.join(absent)}")
    if unscored := [name for name in result.left_out if name not in absent]:
        print(f"Left out by the model's data.unscored: {', '.join(unscored)}")
    for name, value in result.subsets.items():
        print(f"mIoU {value:.2f} for {name}, as papers report it")


def _score(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"


def predictions(done: Predictions, out: str) -> None:
    print(f"Wrote {len(done.masks):,} masks to {out}")
    if archive := done.submission:
        print(
            f"Wrote and checked {archive.path}: a valid mask for each of {archive.count:,} images."
        )
        print(*archive.obstacles or ["That is the server's full count."], sep="\n")


def _registration(entry: Registration | None) -> None:
    if entry is None:
        return
    uri = f"models:/{entry.name}@champion"
    if entry.version == entry.champion_version:
        print(f"Registered as version {entry.version}, which is {uri}")
    else:
        print(
            f"Registered as version {entry.version}. {uri} stays version {entry.champion_version}."
        )


def _table(rows: Sequence[Sequence[object]]) -> None:
    header, *body = [[str(cell) for cell in row] for row in rows]
    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in body:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
