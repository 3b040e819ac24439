"""A sweep's tables and its self-contained report.html, from whatever its directory holds."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from matplotlib.figure import Figure

from raysegda.data.images import PALETTE
from raysegda.files import write_text
from raysegda.sweep import tables
from raysegda.sweep.directory import CHOSEN_BY, REPORT_FILE, SweepDirectory, SweepState

MAX_NAMED_CURVES = 12


def write_report(directory: SweepDirectory) -> SweepState:
    state = directory.state()
    for name, render in {
        "trials.csv": tables.trials_csv,
        "table.csv": tables.table_csv,
        "table.md": tables.table_markdown,
        "table.tex": tables.table_latex,
        REPORT_FILE: _html,
    }.items():
        write_text(directory.path / name, render(state))
    return state


def _html(state: SweepState) -> str:
    best = state.best
    finished = [trial for trial in state.trials if trial.standing.status == "finished"]
    baselines = [trial for trial in finished if trial.is_baseline and trial is not best]
    baseline = next((trial for trial in baselines if best and trial.seed == best.seed), None)
    shown = {"Best trial": best, f"Baseline ({state.baseline})": baseline}
    results = {title: trial.run.result() for title, trial in shown.items() if trial}
    classes = best.run.experiment().classes if best else []
    panel = max(best.run.panels.glob("*.png"), default=None) if best else None
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return pages.get_template("report.html.jinja").render(
        state=state,
        baseline=baseline,
        chosen_by=CHOSEN_BY,
        rows=tables.text_rows(state),
        curves=_data_uri(_curves(state)),
        results=results,
        colours={name: PALETTE[index].tobytes().hex() for index, name in enumerate(classes)},
        predictions={
            title: _data_uri(trial.run.predictions.read_bytes())
            for title, trial in shown.items()
            if trial
        },
        panel=panel and _data_uri(panel.read_bytes()),
        errors={
            trial.name: trial.run.error.read_text(encoding="utf-8")
            for trial in state.trials
            if trial.standing.status == "failed"
        },
    )


def _curves(state: SweepState) -> bytes:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    best = state.best
    for trial in state.trials:
        if curve := trial.run.curve():
            style = "k.--" if trial.is_baseline else ".-"
            width = 3 if trial is best else 1.2
            points = list(curve), list(curve.values())
            (line,) = axes.plot(*points, style, linewidth=width, label=trial.name)
            if trial.standing.status == "stopped":
                axes.plot(max(curve), curve[max(curve)], "X", color=line.get_color())
    axes.set(xlabel="step", ylabel="validation mIoU")
    axes.spines[["top", "right"]].set_visible(False)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MAX_NAMED_CURVES:
        figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(png := io.BytesIO(), format="png", dpi=130)
    return png.getvalue()


def _data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
