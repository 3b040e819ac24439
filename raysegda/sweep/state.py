"""A sweep as it stands on disk, whether running, broken off or done."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysegda.config.criteria import LABEL_FREE, describe, metric_of
from raysegda.config.loading import Settings
from raysegda.runs.caveats import caveats
from raysegda.runs.directory import Progress, RunDirectory


@dataclass(frozen=True)
class StoredSetting:
    name: str
    role: str
    values: Settings
    seeds: list[int]
    runs: list[RunDirectory]
    published: dict[str, Any] | None = None


@dataclass(frozen=True)
class Choice:
    """A winner by another rule than the best mean."""

    trial: str
    chosen_by: str
    details: dict[str, Any]  # added to the sweep's result.json


@dataclass(frozen=True)
class TrialState:
    name: str
    seed: int
    run: RunDirectory
    progress: Progress
    final: dict[str, float]  # its last metrics; empty unless it has finished
    inherited: int  # steps that it took over from another run
    data: str | None  # the fingerprint of data.val
    seen_val: bool  # whether it trained on labels of data.val

    @classmethod
    def read(cls, seed: int, run: RunDirectory) -> "TrialState":
        progress, experiment = run.progress(), run.experiment() if run.exists() else None
        final = run.final_metrics() if progress.status == "finished" else {}
        data = experiment.fingerprints.get("data.val") if experiment else None
        seen = bool(experiment and experiment.seen_val)
        return cls(run.path.name, seed, run, progress, final, run.inheritance().steps, data, seen)

    def score(self, criterion: str) -> float | None:
        return self.final.get(metric_of(criterion))


@dataclass(frozen=True)
class Cell:
    """A setting's trials. Only finished ones give a score."""

    name: str
    role: str
    values: Settings
    trials: list[TrialState]
    published: dict[str, Any] | None

    def scores(self, criterion: str) -> dict[int, float]:
        return {t.seed: s for t in self.trials if (s := t.score(criterion)) is not None}

    def mean(self, criterion: str) -> float | None:
        scores = self.scores(criterion).values()
        return statistics.fmean(scores) if scores else None

    def spread(self, criterion: str) -> float | None:
        scores = self.scores(criterion).values()
        return statistics.stdev(scores) if len(scores) > 1 else None

    def iou(self) -> dict[str, float]:
        """The mean over the finished seeds in which the class has one."""
        prefix, finals = "val/iou/", [trial.final for trial in self.trials]
        keys = dict.fromkeys(key for final in finals for key in final if key.startswith(prefix))
        return {
            k.removeprefix(prefix): statistics.fmean(f[k] for f in finals if k in f) for k in keys
        }

    @property
    def data(self) -> str | None:
        return self.trials[0].data

    @property
    def status(self) -> str:
        counts = Counter(
            f"stopped at step {now.steps}" if now.status == "stopped" else now.status
            for now in (trial.progress for trial in self.trials)
        )
        return ", ".join(text if len(counts) == 1 else f"{n} {text}" for text, n in counts.items())


def read_cells(settings: Iterable[StoredSetting]) -> list[Cell]:
    cells = [
        Cell(s.name, s.role, s.values, list(map(TrialState.read, s.seeds, s.runs)), s.published)
        for s in settings
    ]
    combined, consistency, source = map(metric_of, ("combined", "consistency", "source"))
    finals = [trial.final for cell in cells for trial in cell.trials if consistency in trial.final]
    # A source-free run has no source score to combine, so the others are compared without theirs.
    for final in finals if any(source not in final for final in finals) else []:
        final[combined] = final[consistency]
    return cells


def best_first(cells: Iterable[Cell], criterion: str) -> list[TrialState]:
    """Finished trials, by their setting's mean, as one seed may be lucky, then by their own."""
    ranked = []
    for cell in sorted(cells, key=lambda cell: -(cell.mean(criterion) or 0)):
        scores = cell.scores(criterion)
        # A collapsed model scores 0 without labels, and is out.
        unfit = (None, 0) if criterion in LABEL_FREE else (None,)
        fit = [trial for trial in cell.trials if scores.get(trial.seed) not in unfit]
        ranked += sorted(fit, key=lambda t: (not t.run.model.exists(), -scores[t.seed]))
    return ranked


@dataclass(frozen=True)
class SweepState:
    cells: list[Cell]
    keys: list[str]
    criterion: str
    name: str
    notes: list[str]
    published_in: str | None
    mlflow_url: str  # of the experiment's runs
    choice: Choice | None = None

    @cached_property
    def trials(self) -> list[TrialState]:
        return [trial for cell in self.cells for trial in cell.trials]

    @property
    def chosen_by(self) -> str:
        return self.choice.chosen_by if self.choice else describe(self.criterion)

    @cached_property
    def shown(self) -> str:
        """The score in the tables' cells: one by the labels, wherever there are some."""
        labelled = any(trial.data for trial in self.trials)
        return "miou" if labelled and self.criterion in LABEL_FREE else self.criterion

    @cached_property
    def ranked(self) -> list[TrialState]:
        return best_first(self.cells, self.criterion)

    @cached_property
    def best(self) -> TrialState | None:
        """None where trials were scored on different data, as no one of them is then the best."""
        if self.choice:
            return next(trial for trial in self.trials if trial.name == self.choice.trial)
        return self.ranked[0] if len({trial.data for trial in self.ranked}) == 1 else None

    @cached_property
    def caveats(self) -> list[str]:
        """What the best scores hide, and which of the others are not held out."""
        tops = [self.best] if self.best else list({t.data: t for t in self.ranked[::-1]}.values())
        found = [f"{trial.name}: {text}" for trial in tops for text in caveats(trial.run)]
        if seen := [c.name for c in self.cells if any(t.seen_val for t in c.trials)]:
            named = "any setting" if len(seen) == len(self.cells) else ", ".join(seen)
            found.append(f"Scores are not held out for {named}: training read labels of data.val.")
        return found

    @cached_property
    def varied_keys(self) -> list[str]:
        swept = [cell for cell in self.cells if cell.role == "swept"]
        return [key for key in self.keys if len({str(cell.values[key]) for cell in swept}) > 1]

    def cell_of(self, trial: TrialState) -> Cell:
        return next(cell for cell in self.cells if any(t is trial for t in cell.trials))

    @property
    def steps_taken(self) -> int:
        return sum(max(trial.progress.steps - trial.inherited, 0) for trial in self.trials)
