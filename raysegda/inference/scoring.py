"""All that `evaluate` measures: more than validation does, and also for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raysegda.data.dataset import Dataset
from raysegda.data.metrics import Scores, boundary_scores, by_class, scores_from
from raysegda.inference.held_out import seen_images
from raysegda.models.interface import Model
from raysegda.models.suiting import remarks, suited_to
from raysegda.runs.caveats import weak_classes
from raysegda.storage.documents import as_csv
from raysegda.train.counting import count_pixels, scores_of

BY_CLASS = ("iou", "dice", "precision", "recall", "boundary")


@dataclass(frozen=True)
class ImageScores:
    row: int
    name: str
    scores: Scores  # without the confusion matrix, which is large

    @property
    def main_iou(self) -> float | None:
        """The foreground's, or else the mean. None if there is nothing to score."""
        scores = self.scores
        if scores.foreground:
            return scores.iou[scores.foreground]
        return scores.miou if len(scores.left_out) < len(scores.iou) else None


def score(
    model: Model, dataset: Dataset, advance: Callable[[int], object]
) -> tuple[Scores, list[ImageScores]]:
    classes, names = model.classes, dataset.index["name"].to_pylist()
    images: list[ImageScores] = []
    model = suited_to(model, dataset)

    def look_at(row: int, label: np.ndarray, mask: np.ndarray, matrix: np.ndarray) -> None:
        boundary = by_class(classes, boundary_scores(label, mask, len(classes)))
        own = replace(scores_from(matrix, classes, 1, model.unscored), confusion=[])
        images.append(ImageScores(row, names[row], replace(own, boundary=boundary)))
        advance(1)

    matrices = count_pixels(model, dataset, range(len(dataset)), look_at)
    scores, conditions, rest = scores_of(matrices, model, dataset), {}, images
    for name, condition in scores.conditions.items():
        conditions[name] = _with_boundary(condition, rest[: condition.count])
        rest = rest[condition.count :]
    seen = seen_images(model.trained_on, dataset)
    caveats = [_leak(len(seen)), weak_classes(scores.iou, model.unscored)]
    caveats += remarks(model, dataset.manifest.bands)
    scores = replace(scores, conditions=conditions, caveats=list(filter(None, caveats)))
    return _with_boundary(scores, images), images


def _leak(seen: int) -> str | None:
    if not seen:
        return None
    return f"The score is not held out: the model was trained on {seen:,} of these images."


def _with_boundary(scores: Scores, images: Sequence[ImageScores]) -> Scores:
    """Each class's mean over the images in which it is labelled or predicted."""
    each = [image.scores.boundary or {} for image in images]
    found = {name: [v for own in each if (v := own[name]) is not None] for name in scores.iou}
    means = {name: float(np.mean(values)) if values else None for name, values in found.items()}
    return replace(scores, boundary=means)


def per_image_csv(images: Sequence[ImageScores]) -> str:
    first = images[0].scores
    classes = sorted(first.iou, key=lambda name: name != first.foreground)
    columns = [(kind, name) for name in classes for kind in BY_CLASS]

    def row(image: ImageScores) -> list[object]:
        own = image.scores
        means = [own.miou, own.mdice] if len(own.left_out) < len(classes) else [None, None]
        return [image.name, *means, *(getattr(own, kind)[name] for kind, name in columns)]

    header = ["name", "miou", "mdice", *(f"{kind}/{name}" for kind, name in columns)]
    return as_csv([header, *map(row, images)])
