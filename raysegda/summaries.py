"""What each command prints when it is done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from raysegda.api import SweepOutcome, TrainOutcome
    from raysegda.data.dataset import Manifest
    from raysegda.engine.evaluation import Scores
    from raysegda.sweep.spec import Sweep
    from raysegda.tracking.registry import Registration


def dataset(manifest: Manifest, out: str) -> None:
    pixels = manifest.class_pixels
    if pixels:
        shares = [f"{count / sum(pixels):.2%}" if count else "never occurs" for count in pixels]
        _table([("class", "share of labelled pixels"), *zip(manifest.classes, shares, strict=True)])
    print(f"Wrote {manifest.count} {'labelled' if pixels else 'unlabelled'} images to {out}")


def run(outcome: TrainOutcome, out: str) -> None:
    result = outcome.result
    score = "" if result.miou is None else f", mIoU {result.miou:.2f} on data.val"
    print(f"Finished {result.steps} steps{score}. The model is in {out}")
    _registration(outcome.registration)


def plan(planned: Sweep) -> None:
    header = ["trial", *planned.space, "steps", "workers", "judged at steps"]
    rows = [
        [
            *(trial.name, *(trial.values.get(key, "") for key in planned.space)),
            *(trial.config.train.steps, trial.config.train.workers),
            ", ".join(map(str, trial.rungs)),
        ]
        for trial in planned.trials
    ]
    _table([header, *rows])
    total = sum(trial.config.train.steps for trial in planned.trials)
    print(f"{len(rows)} trials, {total:,} steps at most.", *planned.notes)


def sweep(outcome: SweepOutcome) -> None:
    from raysegda.sweep.directory import CHOSEN_BY
    from raysegda.sweep.tables import text_rows

    state = outcome.state
    _table(text_rows(state))
    for note in state.notes:
        print(note)
    for trial in state.trials:
        if trial.standing.status == "failed":
            reason = trial.run.error.read_text(encoding="utf-8").strip().rpartition("\n")[2]
            print(f"Trial {trial.name} failed: {reason} See {trial.run.error}")
    if state.best:
        print(f"Best: {state.best.name}, {state.best.standing.miou:.2f}, chosen by {CHOSEN_BY}.")
    _registration(outcome.registration)
    print(f"Report: {outcome.report}")


def scores(result: Scores, location: str) -> None:
    scored = {name: value for name, value in result.iou.items() if value is not None}
    _table([("class", "IoU"), *((name, f"{value:.2f}") for name, value in scored.items())])
    print(f"mIoU {result.miou:.2f} over {len(scored)} classes, {result.count} images of {location}")
    if absent := [name for name in result.iou if name not in scored]:
        print(f"Left out, as neither labelled nor predicted: {', '.join(absent)}")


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
