"""Scores of predicted masks against true ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raysegda.config.benchmarks import CITYSCAPES_CLASSES, SYNTHIA_MEANS
from raysegda.data.images import VOID
from raysegda.data.masks import value_counts

ByClass = dict[str, float | None]

BOUNDARY_TOLERANCE = 2  # pixels


@dataclass(frozen=True)
class Scores:
    """In percent. A class has no score where that would be 0 of 0 pixels."""

    miou: float
    iou: ByClass
    count: int
    left_out: list[str]  # of the means: classes without an IoU, and the model's `data.unscored`
    subsets: dict[str, float]  # other means that papers report, such as synthia13
    confusion: list[list[int]]  # pixels; rows are the true classes
    split: str
    conditions: "dict[str, Scores]"
    mdice: float
    dice: ByClass
    precision: ByClass
    recall: ByClass
    foreground: str | None  # of two classes
    # Only `evaluate` gives these. Validation during training does not spend the time.
    boundary: ByClass | None = None
    caveats: list[str] = field(default_factory=list)

    @property
    def main_dice(self) -> float:
        return main_dice(self.iou, self.left_out)


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Rows are the true classes. Void pixels are dropped."""
    pairs = truth.astype(np.uint16) * class_count + predicted
    return value_counts(pairs, (VOID + 1) * class_count).reshape(-1, class_count)[:class_count]


def class_iou(matrix: np.ndarray, absent: float = np.nan, full: int = 1) -> np.ndarray:
    """From 0 to `full`, and `absent` for a class that is neither labelled nor predicted."""
    overlap = matrix.diagonal()
    return _ratio(full * overlap, matrix.sum(0) + matrix.sum(1) - overlap, absent)


def dice_of(iou: float) -> float:
    """Both in percent."""
    return 200 * iou / (100 + iou)


def _ratio(part: np.ndarray, whole: np.ndarray, absent: float = np.nan) -> np.ndarray:
    return np.divide(part, whole, out=np.full(whole.shape, absent, float), where=whole > 0)


def by_class(classes: Sequence[str], scores: np.ndarray) -> ByClass:
    pairs = zip(classes, scores.tolist(), strict=True)
    return {name: None if np.isnan(score) else score for name, score in pairs}


def mean_score(scores: ByClass, without: Collection[str] = ()) -> float:
    kept = [value for name, value in scores.items() if value is not None and name not in without]
    return float(np.mean(kept or [0]))


def foreground(classes: Sequence[str]) -> str | None:
    """The second of two classes, unless that is named as the background."""
    if len(classes) != 2:
        return None
    return classes[0] if classes[1].lower().strip("_") in ("background", "bg") else classes[1]


def main_dice(iou: ByClass, unscored: Collection[str] = ()) -> float:
    """The foreground's Dice, or else the mean."""
    if name := foreground(list(iou)):
        return dice_of(iou[name] or 0)
    return mean_score({name: value and dice_of(value) for name, value in iou.items()}, unscored)


def headline(miou: float, iou: ByClass) -> str:
    """With two classes an easy background lifts the mean, so the foreground comes first."""
    name = foreground(list(iou))
    if name is None or (score := iou[name]) is None:
        return f"mIoU {miou:.2f}"
    return f"{name} IoU {score:.2f}, Dice {dice_of(score):.2f}; mIoU {miou:.2f}"


def scores_from(
    matrix: np.ndarray,
    classes: list[str],
    count: int,
    unscored: Collection[str] = (),
    split: str = "",
    conditions: Mapping[str, Scores] | None = None,
) -> Scores:
    iou = by_class(classes, class_iou(matrix, full=100))
    dice = {name: value and dice_of(value) for name, value in iou.items()}
    means = SYNTHIA_MEANS if classes == CITYSCAPES_CLASSES else {}
    return Scores(
        miou=mean_score(iou, unscored),
        iou=iou,
        count=count,
        left_out=[name for name in classes if iou[name] is None or name in unscored],
        subsets={name: mean_score(iou, without) for name, without in means.items()},
        confusion=matrix.tolist(),
        split=split,
        conditions={**(conditions or {})},
        mdice=mean_score(dice, unscored),
        dice=dice,
        precision=by_class(classes, _ratio(100 * matrix.diagonal(), matrix.sum(0))),
        recall=by_class(classes, _ratio(100 * matrix.diagonal(), matrix.sum(1))),
        foreground=foreground(classes),
    )


def boundary_scores(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Per class, the percentage of both masks' outline pixels that lie near the other's outline.

    This is the normalised surface Dice. It is NaN for a class that is in neither mask.
    """
    reach = BOUNDARY_TOLERANCE
    masks = truth, np.where(truth == VOID, truth, predicted)
    outlines = [np.pad(_outlines(mask), reach, constant_values=VOID).ravel() for mask in masks]
    steps, width = range(-reach, reach + 1), truth.shape[1] + 2 * reach
    offsets = [y * width + x for y in steps for x in steps if y * y + x * x <= reach * reach]
    matched, total = np.zeros((2, class_count), np.int64)
    for own, other in (outlines, outlines[::-1]):
        places = np.flatnonzero(own != VOID)
        classes, near = own[places], np.zeros(len(places), bool)
        for offset in offsets:
            near |= other[places + offset] == classes
        matched += np.bincount(classes[near], minlength=class_count)
        total += np.bincount(classes, minlength=class_count)
    return _ratio(100 * matched, total)


def _outlines(mask: np.ndarray) -> np.ndarray:
    """The mask, void but for pixels that touch another class, void or the image's edge."""
    padded = np.pad(mask, 1, constant_values=VOID)
    inner = (mask == padded[:-2, 1:-1]) & (mask == padded[2:, 1:-1])
    inner &= (mask == padded[1:-1, :-2]) & (mask == padded[1:-1, 2:])
    return np.where(inner, np.uint8(VOID), mask)
