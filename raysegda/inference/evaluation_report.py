"""One self-contained HTML page: the scores, the confusion matrix and the worst images."""

import io
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from jinja2 import Environment, FileSystemLoader
from PIL import Image

from raysegda.data.dataset import Dataset
from raysegda.data.images import PALETTE, VOID, colourise, fit_image, fitted_size, resize_mask
from raysegda.data.metrics import BOUNDARY_TOLERANCE, Scores, headline
from raysegda.inference import score_table
from raysegda.inference.confusion_plot import confusion_plot
from raysegda.inference.scoring import ImageScores
from raysegda.models.interface import Model
from raysegda.models.suiting import suited_to
from raysegda.storage.documents import data_uri

WORST = 8
BOX = 384, 384
WRONG, RIGHT = (213, 50, 30), (235, 235, 235)


def evaluation_report(
    title: str, model: Model, dataset: Dataset, scores: Scores, images: Sequence[ImageScores]
) -> str:
    model = suited_to(model, dataset)
    scored = [image for image in images if image.main_iou is not None]
    worst = sorted(scored, key=lambda image: image.main_iou or 0)[:WORST]
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return pages.get_template("evaluation.html.jinja").render(
        title=title,
        sentences=score_table.sentences(scores),
        table=score_table.table(scores),
        tolerance=BOUNDARY_TOLERANCE,
        confusion=data_uri(confusion_plot(scores, "png")),
        colours={name: PALETTE[index].tobytes().hex() for index, name in enumerate(model.classes)},
        worst=[
            (w.name, headline(w.scores.miou, w.scores.iou), _pictures(model, dataset, w.row))
            for w in worst
        ],
    )


def error_map(label: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Small, and red wherever any pixel is wrong, so that shrinking hides no thin error."""
    size = fitted_size(label.shape[1], label.shape[0], BOX)
    wrong = ((label != mask) & (label != VOID)).astype(np.float32)
    method = cv2.INTER_AREA if size[0] < label.shape[1] else cv2.INTER_NEAREST_EXACT
    picture = np.full((size[1], size[0], 3), RIGHT, np.uint8)
    picture[resize_mask(label, size) == VOID] = PALETTE[VOID]
    picture[cv2.resize(wrong, size, interpolation=method) > 0] = WRONG
    return picture


def _pictures(model: Model, dataset: Dataset, row: int) -> dict[str, str]:
    image, label = dataset.image(row), dataset.label(row)
    mask, small = model.segment(image), fit_image(model.intake.picture(image), BOX)
    size = small.shape[1], small.shape[0]
    pictures = {
        "image": small,
        "label": colourise(resize_mask(label, size)),
        "prediction": colourise(resize_mask(mask, size)),
        "errors": error_map(label, mask),
    }
    return {title: _embedded(picture) for title, picture in pictures.items()}


def _embedded(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
    return data_uri(png.getvalue())
