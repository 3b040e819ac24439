"""Using a trained model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.runtime.progress import progress_bar
from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.config.inference import Inference
    from raysegda.data.metrics import Scores
    from raysegda.inference.submission import Submission
    from raysegda.models.trained import TrainedModel
from raysegda.api.arguments import PathLike, local


@dataclass(frozen=True)
class Predictions:
    masks: list[Path]
    submission: Submission | None


def load_model(model: PathLike, inference: Inference | None = None) -> TrainedModel:
    """Load a run's or sweep's directory, a models:/ URI, or a paper's released checkpoint.

    `inference` asks for sliding windows, flipping or several scales.
    """
    from raysegda.models.trained import TrainedModel
    from raysegda.storage.files import MLFLOW_SCHEMES

    if str(model).startswith(MLFLOW_SCHEMES):
        from raysegda.tracking.registry import fetch_weights

        model = fetch_weights(str(model))
    return TrainedModel.load(locate(model), inference)


def evaluate(
    model: PathLike,
    dataset: PathLike,
    inference: Inference | None = None,
    *,
    plot: PathLike | None = None,
) -> Scores:
    """Score `model` on every image of a prepared, labelled dataset, at native resolution.

    `plot` is a file for a picture of the confusion matrix.
    """
    from raysegda.data.dataset import Dataset

    data = Dataset(dataset)
    if plot:
        from raysegda.inference.confusion_plot import check_plot_file, save_confusion_plot

        check_plot_file(local(plot))

    from raysegda.runs.resolve import check_dataset
    from raysegda.train import evaluation

    loaded = load_model(model, inference)
    check_dataset(data, loaded.classes, str(model), needs_labels=True)
    data.verify()
    with progress_bar("Evaluating", len(data)) as advance:
        scores = evaluation.evaluate(loaded, data, advance)
    if plot:
        save_confusion_plot(local(plot), scores)
    return scores


def predict(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    inference: Inference | None = None,
    *,
    overlays: bool = False,
    submission: str | None = None,
) -> Predictions:
    """Write `out/<stem>.png`, of class indices, for files, folders and prepared datasets.

    `overlays` adds coloured pictures in `out/overlays`. `submission` names a benchmark, and adds
    the zip file for its test server.
    """
    from raysegda.inference import submission as submitting
    from raysegda.inference.prediction import find_pictures, write_masks
    from raysegda.storage.files import make_directory

    folder = local(out)
    locations = [images] if isinstance(images, PathLike) else images
    pictures = find_pictures([str(location) for location in locations], folder)
    if submission:
        submitting.check_pictures(submission, pictures)
    loaded = load_model(model, inference)
    if submission:
        submitting.check_classes(loaded.classes, model)
    make_directory(folder)
    with progress_bar("Predicting", len(pictures)) as advance:
        write_masks(loaded, pictures, folder, overlays, advance)
    archive = submitting.write_submission(submission, pictures, folder) if submission else None
    return Predictions([picture.mask_in(folder) for picture in pictures], archive)
