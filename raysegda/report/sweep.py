"""A sweep's tables and its self-contained report.html, from whatever its directory holds."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from raysegda.config.criteria import LABEL_FREE
from raysegda.data.images import PALETTE
from raysegda.report import formats, plots, tables
from raysegda.storage.documents import as_csv, data_uri
from raysegda.sweep.directory import FIGURES, REPORT_FILE, REPORTS, SweepDirectory
from raysegda.sweep.state import SweepState


def write_report(directory: SweepDirectory) -> SweepState:
    outputs = directory.outputs()
    outputs.check([*REPORTS, *FIGURES])
    state = directory.state()
    shown, drawn = tables.all_tables(state), plots.figures(state)
    for name, figure in drawn.items():
        outputs.write(name, figure.pdf)
    for name, text in {
        "trials.csv": as_csv(tables.trial_rows(state)),
        "table.csv": as_csv(tables.setting_rows(state)),
        "table.md": formats.markdown(shown),
        "table.tex": formats.latex(shown, state.name),
        REPORT_FILE: _html(state, shown, list(drawn.values())),
    }.items():
        outputs.write(name, text)
    return state


def _html(state: SweepState, shown: list[tables.Table], drawn: list[plots.Drawn]) -> str:
    best = state.best
    pictured = {"Best trial": best} if best else {}
    references = [t for cell in state.cells if cell.role != "swept" for t in cell.trials if t.final]
    baseline = next((trial for trial in references if trial is not best), None)
    if baseline:
        pictured[state.cell_of(baseline).name] = baseline
    panel = max(best.run.panels.glob("*.png"), default=None) if best else None
    classes = best.run.experiment().classes if best else []
    runs = {trial.name: trial.run for trial in state.trials}
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return pages.get_template("sweep.html.jinja").render(
        state=state,
        baseline=baseline,
        label_free=LABEL_FREE,
        best_score=best and tables.best_score(state, best),
        tables=shown,
        figures={figure.title: data_uri(figure.png) for figure in drawn},
        colours={name: PALETTE[index].tobytes().hex() for index, name in enumerate(classes)},
        predictions={
            title: data_uri(trial.run.predictions.read_bytes())
            for title, trial in pictured.items()
            if trial.run.predictions.exists()
        },
        predictions_of=lambda name: data_uri(runs[name].predictions.read_bytes()),
        panel=panel and data_uri(panel.read_bytes()),
        errors={
            trial.name: trial.run.error.read_bytes().decode()
            for trial in state.trials
            if trial.progress.status == "failed"
        },
    )
