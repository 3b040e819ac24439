"""A sweep as it stands on disk, whether running, broken off or done."""

import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysegda.config.criteria import describe, metric_of
from raysegda.config.loading import Settings
from raysegda.runs.directory import Progress, RunDirectory


@dataclass(frozen=True)
class TrialState:
    name: str
    seed: int
    run: RunDirectory
    progress: Progress
    final: dict[str, float]  # its last metrics; empty unless it has finished
    inherited: int  # steps that it took over from another run
    data: str | None  # the fingerprint of data.val

    @classmethod
    def read(cls, name: str, seed: int, run: RunDirectory) -> "TrialState":
        progress = run.progress()
        final = run.final_metrics() if progress.status == "finished" else {}
        data = run.experiment().fingerprints.get("data.val") if run.exists() else None
        return cls(name, seed, run, progress, final, run.inheritance().steps, data)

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


@dataclass(frozen=True)
class SweepState:
    cells: list[Cell]
    keys: list[str]
    criterion: str
    name: str
    notes: list[str]
    published_in: str | None
    mlflow_url: str  # of the experiment's runs

    @property
    def trials(self) -> list[TrialState]:
        return [trial for cell in self.cells for trial in cell.trials]

    @property
    def chosen_by(self) -> str:
        return describe(self.criterion)

    @cached_property
    def shown(self) -> str:
        """The score in the tables' cells: mIoU wherever there are labels."""
        return "miou" if any(trial.data for trial in self.trials) else self.criterion

    @cached_property
    def ranked(self) -> list[TrialState]:
        """Finished trials, best first. A collapsed model scores 0 without labels, and is out."""
        scores = {trial.name: trial.score(self.criterion) for trial in self.trials}
        fit = [
            trial
            for trial in self.trials
            if scores[trial.name] or (scores[trial.name] == 0 and self.criterion == "miou")
        ]
        return sorted(fit, key=lambda trial: -(scores[trial.name] or 0))

    @property
    def best(self) -> TrialState | None:
        """None where trials were scored on different data, as no one of them is then the best."""
        return self.ranked[0] if len({trial.data for trial in self.ranked}) == 1 else None

    def cell_of(self, trial: TrialState) -> Cell:
        return next(cell for cell in self.cells if any(t is trial for t in cell.trials))

    @property
    def steps_taken(self) -> int:
        return sum(max(trial.progress.steps - trial.inherited, 0) for trial in self.trials)
