"""Which differences are more than seed noise, and how well each criterion ranked the trials."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
from scipy import special

from raysegda.config.criteria import LABEL_FREE
from raysegda.sweep.state import Cell, SweepState

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Gap:
    """A cell's score minus the leading cell's, over the seeds that both have finished."""

    mean: float
    margin: float | None  # of the paired t interval; one seed gives none

    @property
    def significance(self) -> str:
        if self.margin is None:
            return "noise unknown"
        return "within noise" if abs(self.mean) <= self.margin else "beyond noise"


def leaders(state: SweepState) -> dict[str | None, Cell]:
    """The cell with the best mean, for each set of validation data. Of equals, the first."""
    scored = [cell for cell in state.cells if cell.scores(state.shown)]
    ranked = sorted(scored, key=lambda cell: cell.mean(state.shown) or 0, reverse=True)
    return {cell.data: cell for cell in reversed(ranked)}


def paired_gap(scores: dict[int, float], leading: dict[int, float]) -> Gap | None:
    gaps = [score - leading[seed] for seed, score in scores.items() if seed in leading]
    if len(gaps) < 2:
        return Gap(gaps[0], None) if gaps else None
    quantile = special.stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2)
    return Gap(statistics.fmean(gaps), quantile * statistics.stdev(gaps) / math.sqrt(len(gaps)))


@dataclass(frozen=True)
class Ranking:
    criterion: str
    correlation: float | None  # Spearman's, with mIoU
    pick: str
    lost: float  # mIoU, against the best of these trials
    count: int


def rankings(state: SweepState) -> list[Ranking]:
    found = []
    for criterion in LABEL_FREE if state.best else ():
        trials = [t for t in state.trials if None not in (t.score("miou"), t.score(criterion))]
        if len(trials) < 2:
            continue
        mious, scores = (np.array([t.score(c) for t in trials]) for c in ("miou", criterion))
        varied = np.ptp(mious) and np.ptp(scores)
        correlation = float(np.corrcoef(_ranks(mious), _ranks(scores))[0, 1]) if varied else None
        pick = int(scores.argmax())
        lost = float(mious.max() - mious[pick])
        found.append(Ranking(criterion, correlation, trials[pick].name, lost, len(trials)))
    return found


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. Importing scipy.stats for this would take a second."""
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
