"""trials.csv, and the table of settings as Markdown, CSV and LaTeX."""

import csv
import io
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raysegda.sweep.directory import CHOSEN_BY, SweepState, TrialState

LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
}
LATEX_ESCAPES = str.maketrans(
    LATEX_WORDS | {character: f"\\{character}" for character in "&%$#_{}"}
)


@dataclass(frozen=True)
class Setting:
    """The trials that differ only in their seed. Only finished ones give a score."""

    name: str
    values: list[Any]
    scores: list[float]
    status: str

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def score_text(self) -> str:
        mean = "" if self.mean is None else f"{self.mean:.2f}"
        return mean if self.spread is None else f"{mean} ± {self.spread:.2f}"


def settings_of(state: SweepState) -> list[Setting]:
    """Best first."""
    grouped = defaultdict(list)
    for trial in state.trials:
        grouped[trial.name.rpartition("-")[0]].append(trial)
    settings = [
        Setting(
            f"{name} ({state.baseline})" if trials[0].is_baseline else name,
            [trials[0].values.get(key, "") for key in state.keys],
            [t.standing.miou or 0.0 for t in trials if t.standing.status == "finished"],
            _status(trials),
        )
        for name, trials in grouped.items()
    ]
    return sorted(settings, key=lambda setting: 1 if setting.mean is None else -setting.mean)


def _status(trials: list[TrialState]) -> str:
    counts = Counter(
        f"stopped at step {now.steps}" if now.status == "stopped" else now.status
        for now in (trial.standing for trial in trials)
    )
    return ", ".join(text if len(counts) == 1 else f"{n} {text}" for text, n in counts.items())


def text_rows(state: SweepState) -> list[list[str]]:
    """The table for people, with its header."""
    rows = [
        [s.name, *map(str, s.values), s.score_text, str(len(s.scores)), s.status]
        for s in settings_of(state)
    ]
    return [["setting", *state.keys, "mIoU", "seeds", "status"], *rows]


def trials_csv(state: SweepState) -> str:
    """`miou` is the score after `steps`, and final only where `status` is finished."""
    rows = [
        [
            *(trial.name, *(trial.values.get(key) for key in state.keys), trial.seed),
            *(trial.standing.status, trial.standing.steps, trial.standing.miou),
            trial.run.mlflow_run_id(),
        ]
        for trial in state.trials
    ]
    return _csv([["trial", *state.keys, "seed", "status", "steps", "miou", "mlflow_run_id"], *rows])


def table_csv(state: SweepState) -> str:
    rows = [
        [s.name, *s.values, s.mean, s.spread, len(s.scores), s.status] for s in settings_of(state)
    ]
    return _csv([["setting", *state.keys, "miou", "miou_sd", "seeds", "status"], *rows])


def table_markdown(state: SweepState) -> str:
    header, *rows = [[_markdown(cell) for cell in row] for row in text_rows(state)]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, "", " ".join([f"Ranked by {CHOSEN_BY}.", *state.notes]), ""])


def table_latex(state: SweepState) -> str:
    header, *rows = [
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\"
        for row in text_rows(state)
    ]
    begin = rf"\begin{{tabular}}{{{'l' * (len(state.keys) + 1)}rrl}}"
    body = [r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([f"% Ranked by {CHOSEN_BY}.", begin, *body, r"\end{tabular}", ""])


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def _csv(rows: Sequence[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:
        # Spreadsheets run text that begins with one of these as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    csv.writer(text := io.StringIO()).writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()
