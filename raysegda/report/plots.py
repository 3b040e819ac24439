"""The report's figures, each as a PNG for the page and as a PDF for a paper."""

import io
import statistics
from collections import defaultdict
from itertools import combinations, islice
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from raysegda.config.criteria import LABEL_FREE, metric_of
from raysegda.data.fonts import any_script
from raysegda.report.tables import label, score_name
from raysegda.sweep.directory import FIGURES
from raysegda.sweep.state import Cell, SweepState

MAX_NAMED_CURVES, MAX_HEAT_MAPS, MAX_HEAT_VALUES, PANELS_ACROSS = 12, 6, 12, 3
MAX_TICKS, MAX_CURVES = 40, 200
# A user's dollar signs are not mathematics.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
LOG_SPAN = 20


class Drawn(NamedTuple):
    title: str
    png: bytes
    pdf: bytes


def figures(state: SweepState) -> dict[str, Drawn]:
    """By the name of the PDF file."""
    makers = {
        "Heat maps": _heat_maps,
        "Sensitivity": _sensitivity,
        "Learning curves": _curves,
        "Label-free criteria against mIoU": _criteria,
    }
    drawn = {}
    with matplotlib.rc_context(STYLE), any_script():
        for name, (title, make) in zip(FIGURES, makers.items(), strict=True):
            if figure := make(state):
                figure.savefig(png := io.BytesIO(), format="png", dpi=110)
                figure.set_layout_engine("none")  # It is laid out already.
                figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
                drawn[name] = Drawn(title, png.getvalue(), pdf.getvalue())
    return drawn


def _panels(count: int) -> tuple[Figure, list[Any]]:
    across = min(count, PANELS_ACROSS)
    down = -(-count // across)
    figure = Figure(figsize=(max(3.4 * across, 5.5), 3.1 * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


def _scored(state: SweepState) -> list[Cell]:
    return [cell for cell in state.cells if cell.role == "swept" and cell.scores(state.shown)]


def _levels(state: SweepState, key: str) -> list[Any]:
    values = list(
        {str(c.values[key]): c.values[key] for c in state.cells if c.role == "swept"}.values()
    )
    return sorted(values) if _numeric(values) else values


def _numeric(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _heat_maps(state: SweepState) -> Figure | None:
    """Where there are further keys, a square is the mean over them."""
    levels = {key: _levels(state, key) for key in state.varied_keys}
    few = [key for key in levels if len(levels[key]) <= MAX_HEAT_VALUES]
    pairs = list(islice(combinations(few, 2), MAX_HEAT_MAPS))
    if not pairs or not _scored(state):
        return None
    figure, panels = _panels(len(pairs))
    for axes, (down, across) in zip(panels, pairs, strict=True):
        squares: dict[Any, list[float]] = defaultdict(list)
        for cell in _scored(state):
            place = levels[down].index(cell.values[down]), levels[across].index(cell.values[across])
            squares[place] += cell.scores(state.shown).values()
        means = np.full((len(levels[down]), len(levels[across])), np.nan)
        for (row, column), scores in squares.items():
            means[row, column] = statistics.fmean(scores)
            axes.text(column, row, f"{means[row, column]:.1f}", ha="center", va="center")
        axes.imshow(means, cmap="YlGn", alpha=0.7, aspect="auto")
        axes.set_yticks(range(len(means)), map(str, levels[down]))
        axes.set_xticks(range(means.shape[1]), map(str, levels[across]))
        axes.set(xlabel=across, ylabel=down)
    return figure


def _sensitivity(state: SweepState) -> Figure | None:
    """A dot per finished trial, and a line through each value's mean."""
    keys = state.varied_keys
    if not keys or not _scored(state):
        return None
    figure, panels = _panels(len(keys))
    for axes, key in zip(panels, keys, strict=True):
        levels = _levels(state, key)
        numeric = _numeric(levels)
        places = {str(level): level if numeric else n for n, level in enumerate(levels)}
        scores: dict[Any, list[float]] = defaultdict(list)
        for cell in _scored(state):
            scores[places[str(cell.values[key])]] += cell.scores(state.shown).values()
        positions = sorted(scores)
        dots = [(position, score) for position in positions for score in scores[position]]
        axes.plot(*zip(*dots, strict=True), ".", color="0.65")
        axes.plot(
            positions, [statistics.fmean(scores[p]) for p in positions], "o-" if numeric else "o"
        )
        if not numeric:
            ticks = range(0, len(levels), 1 + len(levels) // MAX_TICKS)
            axes.set_xticks(ticks, [str(levels[tick]) for tick in ticks], rotation=35, ha="right")
        elif 0 < LOG_SPAN * levels[0] <= levels[-1]:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.set(xlabel=key, ylabel=score_name(state))
    return figure


def _curves(state: SweepState) -> Figure | None:
    """A colour per setting and a line per seed. A cross marks where the scheduler stopped one."""
    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    axes = figure.subplots()
    cells = state.cells
    if len(cells) > MAX_CURVES:
        cells = sorted(cells, key=lambda cell: -(cell.mean(state.criterion) or 0))[:MAX_CURVES]
        axes.set_title(f"The best {MAX_CURVES} settings")
    for number, cell in enumerate(cells):
        colour = matplotlib.colormaps["tab20"]((2 * number + number // 10) % 20)
        style, name = (".-" if cell.role == "swept" else ".--"), f" {label(state, cell)}"[:40]
        for trial in cell.trials:
            if curve := trial.run.curve(metric_of(state.shown)):
                width = 3 if trial is state.best else 1.2
                axes.plot(list(curve), list(curve.values()), style, c=colour, lw=width, label=name)
                name = ""
                if trial.progress.status == "stopped":
                    axes.plot(max(curve), curve[max(curve)], "X", c=colour, markersize=9)
    axes.set(xlabel="step (a cross: stopped early)", ylabel=score_name(state))
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MAX_NAMED_CURVES:
        figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure if axes.lines else None


def _criteria(state: SweepState) -> Figure | None:
    pairs = {c: [(t.score(c), t.score("miou")) for t in state.trials] for c in LABEL_FREE}
    points = {
        c: both for c, all_ in pairs.items() if len(both := [p for p in all_ if None not in p]) > 1
    }
    if not points:
        return None
    figure, panels = _panels(len(points))
    for axes, (criterion, both) in zip(panels, points.items(), strict=True):
        axes.plot(*zip(*both, strict=True), "o", markersize=4)
        axes.set(xlabel=criterion, ylabel="mIoU")
    return figure
