"""Which differences are more than seed noise, and how well each criterion ranked the trials."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from raysegda.config.criteria import LABEL_FREE
from raysegda.sweep.state import Cell, SweepState

CONFIDENCE = 0.95
# Four trials are in the same order by chance once in 24 times.
MIN_RANKED = 8
MAX_ANALYSED = 500  # settings
MAX_LEVELS = 6  # A numeric key with more values is tested for a trend.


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


def paired_gap(scores: dict[int, float], leading: dict[int, float], count: int = 1) -> Gap | None:
    """The interval is widened for the `count` gaps that are looked at together (Bonferroni)."""
    gaps = [score - leading[seed] for seed, score in scores.items() if seed in leading]
    if len(gaps) < 2:
        return Gap(gaps[0], None) if gaps else None
    quantile = special.stdtrit(len(gaps) - 1, 1 - (1 - CONFIDENCE) / 2 / count)
    return Gap(statistics.fmean(gaps), quantile * statistics.stdev(gaps) / math.sqrt(len(gaps)))


@dataclass(frozen=True)
class Effect:
    key: str
    span: float  # of the scores fitted to its values
    p: float  # of the F test, times the number of keys

    @property
    def significance(self) -> str:
        return "beyond noise" if self.p < 1 - CONFIDENCE else "within noise"


def effects(state: SweepState) -> list[Effect]:
    """An analysis of variance: what each key explains beyond the seeds and the other keys."""
    cells = [cell for cell in state.cells if cell.role == "swept"]
    runs = [(cell, *run) for cell in cells for run in cell.scores(state.shown).items()]
    if not runs or len(cells) > MAX_ANALYSED:
        return []
    scores, seeds = np.array([run[2] for run in runs]), _terms([str(run[1]) for run in runs])
    terms = {key: _terms([run[0].values[key] for run in runs]) for key in state.varied_keys}

    def fitted(without: str | None) -> tuple[np.ndarray, int]:
        design = np.hstack([*(own for key, own in terms.items() if key != without), seeds])
        weights, _, rank, _ = np.linalg.lstsq(design, scores)
        return design @ weights, int(rank)

    whole, rank = fitted(None)
    noise, freedom, found = np.square(scores - whole).sum(), len(runs) - rank, []
    for key in terms if freedom else ():
        rest, lower_rank = fitted(key)
        if own := rank - lower_rank:
            ratio = (np.square(whole - rest).sum() / own) / max(noise / freedom, 1e-12)
            p = min(float(special.fdtrc(own, freedom, ratio)) * len(terms), 1.0)
            found.append(Effect(key, float(np.ptp(whole - rest)), p))
    return found


def _terms(values: list[Any]) -> np.ndarray:
    """A column for each value, or one of ranks."""
    levels, index = np.unique([str(value) for value in values], return_inverse=True)
    if len(levels) > MAX_LEVELS and all(type(value) in (int, float) for value in values):
        return _ranks(np.array(values))[:, None] / len(values)
    return np.eye(len(levels))[index]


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
        varied = len(trials) >= MIN_RANKED and np.ptp(mious) and np.ptp(scores)
        correlation = float(np.corrcoef(_ranks(mious), _ranks(scores))[0, 1]) if varied else None
        pick = int(scores.argmax())
        lost = float(mious.max() - mious[pick])
        found.append(Ranking(criterion, correlation, trials[pick].name, lost, len(trials)))
    return found


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. Importing scipy.stats for this would take a second."""
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
