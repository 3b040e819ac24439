"""The tables of a sweep, as rows of cells. formats.py writes them out."""

from dataclasses import dataclass
from typing import Any

from raysegda.config.benchmarks import CITYSCAPES_CLASSES, NOT_IN_SYNTHIA
from raysegda.config.criteria import LABEL_FREE
from raysegda.data.metrics import headline
from raysegda.report.significance import MIN_RANKED, Gap, effects, leaders, paired_gap, rankings
from raysegda.sweep.state import Cell, SweepState, TrialState

MAX_GRID_COLUMNS = 12
GRID_MARKS = {"best": " *", "within noise": " ~"}


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # the header first
    caption: str = ""
    working: tuple[str, ...] = ()  # columns that a paper has no use for


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def score_name(state: SweepState) -> str:
    return "mIoU" if state.shown == "miou" else state.shown


def best_score(state: SweepState, trial: TrialState) -> str:
    """With its setting's mean, as the best of several seeds is optimistic."""
    cell, result = state.cell_of(trial), trial.run.result()
    text = f"{score_name(state)} {number(trial.score(state.shown))}"
    if result and result.miou is not None and result.iou:
        text = headline(result.miou, result.iou)
    seeds = len(cell.scores(state.shown))
    return f"{text} (its setting: {_score(state, cell)}, {seeds} seeds)" if seeds > 1 else text


def label(state: SweepState, cell: Cell) -> str:
    values = [str(cell.values[key]) for key in state.varied_keys if cell.role == "swept"]
    return ", ".join(values) or cell.name


def comparisons(state: SweepState) -> list[tuple[Cell, Gap | None, str]]:
    """Each cell with its gap to the leading one, and the significance of that gap."""
    leading, compared = leaders(state), []
    others = max(sum(bool(cell.scores(state.shown)) for cell in state.cells) - len(leading), 1)
    for cell in state.cells:
        leader = leading.get(cell.data)
        gap = None
        if leader and leader is not cell:
            gap = paired_gap(cell.scores(state.shown), leader.scores(state.shown), others)
        compared.append((cell, gap, "best" if leader is cell else gap.significance if gap else ""))
    return compared


def _score(state: SweepState, cell: Cell) -> str:
    mean, spread = number(cell.mean(state.shown)), cell.spread(state.shown)
    return mean if spread is None else f"{mean} ± {spread:.2f}"


def _published(cell: Cell) -> float | None:
    return cell.published["miou"] if cell.published else None


def settings_table(state: SweepState) -> Table:
    cited = ["published"] if any(cell.published for cell in state.cells) else []
    chooser = [state.criterion] if state.criterion != state.shown else []
    # A table's benchmark has no value on the user's own data.
    keys = [k for k in state.keys if any(cell.values.get(k) is not None for cell in state.cells)]
    rows = [["setting", *keys, score_name(state), "seeds", "against the best"]]
    rows[0] += [*chooser, *cited, "status"]
    for cell, gap, significance in comparisons(state):
        values = ["" if (v := cell.values.get(key)) is None else str(v) for key in keys]
        row = [cell.name, *values, _score(state, cell), str(len(cell.scores(state.shown)))]
        row.append(f"{gap.mean:+.2f}, {significance}" if gap else significance)
        row += [number(cell.mean(criterion)) for criterion in chooser]
        rows.append([*row, *(number(_published(cell), 1) for _ in cited), cell.status])
    caption = [
        "Mean ± standard deviation over the finished seeds. A gap is within noise if the 95% "
        "interval of its paired differences holds 0, which takes two seeds or more. The intervals "
        "are widened for the number of settings compared (Bonferroni).",
        *(f"Published figures are from {state.published_in}." for _ in cited),
        f"Chosen by {state.chosen_by}.",
        *state.notes,
        *state.caveats,
    ]
    return Table("Settings", rows, " ".join(caption), ("status", "seeds"))


def grid_table(state: SweepState) -> Table | None:
    """A sweep over two keys, laid out as papers do."""
    keys = state.varied_keys
    if len(keys) != 2:
        return None
    entries = {}
    for cell, _, significance in comparisons(state):
        if cell.role == "swept":
            text, seeds = _score(state, cell), len(cell.scores(state.shown))
            text = f"{text} ({seeds}){GRID_MARKS.get(significance, '')}" if text else "-"
            cited = f" [{cell.published['miou']}]" if cell.published else ""
            entries[str(cell.values[keys[0]]), str(cell.values[keys[1]])] = text + cited
    down, across = (list(dict.fromkeys(side)) for side in zip(*entries, strict=True))
    if len(across) > MAX_GRID_COLUMNS or len(entries) < len(down) * len(across):
        return None
    rows = [[first, *(entries[first, second] for second in across)] for first in down]
    caption = "(seeds); * best; ~ within noise of the best; [published]; - no finished run."
    return Table(score_name(state), [[" / ".join(keys), *across], *rows], caption)


def class_table(state: SweepState) -> Table | None:
    scored = [(cell, iou) for cell in state.cells if (iou := cell.iou())]
    if not scored:
        return None
    names = list(dict.fromkeys(name for _, iou in scored for name in iou))
    rows = [["setting", *names, "mIoU"]]
    for cell, iou in scored:
        title = label(state, cell)
        rows.append([title, *(number(iou.get(n), 1) for n in names), number(cell.mean("miou"), 1)])
        if cell.published and (figures := cell.published["iou"]):
            skipped = NOT_IN_SYNTHIA if len(figures) < len(CITYSCAPES_CLASSES) else ()
            listed = [name for name in CITYSCAPES_CLASSES if name not in skipped]
            theirs = dict(zip(listed, figures, strict=False))
            cells = [number(value, 1) for value in (*map(theirs.get, names), _published(cell))]
            rows.append([f"{title} (published)", *cells])
    return Table("IoU by class", rows)


def criteria_table(state: SweepState) -> Table | None:
    rows = [
        [r.criterion, number(r.correlation), r.pick, number(r.lost), str(r.count)]
        for r in rankings(state)
    ]
    header = ["criterion", "rank correlation with mIoU", "its pick", "mIoU lost", "trials"]
    caption = f"A rank correlation is given from {MIN_RANKED} trials on; with fewer it is chance."
    return Table("Choosing without target labels", [header, *rows], caption) if rows else None


def effects_table(state: SweepState) -> Table | None:
    rows = [[e.key, number(e.span), number(e.p, 3), e.significance] for e in effects(state)]
    caption = (
        "An F test of each key over the finished runs, allowing for the seeds and the other keys. "
        "p is multiplied by the number of keys."
    )
    header = ["key", f"span of {score_name(state)}", "p", "effect"]
    return Table("Which keys matter", [header, *rows], caption) if rows else None


def all_tables(state: SweepState) -> list[Table]:
    makers = grid_table, settings_table, effects_table, class_table, criteria_table
    return [table for make in makers if (table := make(state))]


def trial_rows(state: SweepState) -> list[list[Any]]:
    """`miou` is the score after `steps`, and final only where `status` is finished."""
    header = ["trial", "setting", *state.keys, "seed", "status", "steps", "inherited_steps", "miou"]
    rows = [
        [
            *(trial.name, cell.name, *map(cell.values.get, state.keys), trial.seed),
            *(trial.progress.status, trial.progress.steps, trial.inherited, trial.progress.miou),
            *(*map(trial.score, LABEL_FREE), trial.run.mlflow_run_id()),
        ]
        for cell in state.cells
        for trial in cell.trials
    ]
    return [[*header, *LABEL_FREE, "mlflow_run_id"], *rows]


def setting_rows(state: SweepState) -> list[list[Any]]:
    shown = state.shown
    header = ["setting", *state.keys, shown, f"{shown}_sd", "seeds", "gap", "gap_margin"]
    rows = [
        [
            *(cell.name, *map(cell.values.get, state.keys), cell.mean(shown), cell.spread(shown)),
            *(len(cell.scores(shown)), gap and gap.mean, gap and gap.margin, significance),
            *(_published(cell), cell.status),
        ]
        for cell, gap, significance in comparisons(state)
    ]
    return [[*header, "verdict", "published", "status"], *rows]
