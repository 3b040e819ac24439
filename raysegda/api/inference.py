"""Using a trained model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.errors import InputError
from raysegda.runtime.progress import progress_bar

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
    from raysegda.tracking.home import local_model

    return TrainedModel.load(local_model(str(model)), inference)


def evaluate(
    model: PathLike,
    dataset: PathLike,
    inference: Inference | None = None,
    *,
    plot: PathLike | None = None,
    per_image: PathLike | None = None,
    report: PathLike | None = None,
    bands: Sequence[int] | None = None,
    rescale: bool = False,
    tile: int | None = None,
) -> Scores:
    """Score `model` on every image of a prepared, labelled dataset, at native resolution.

    `plot` is a file for a picture of the confusion matrix, `per_image` a CSV file for each image's
    scores, and `report` an HTML file that also shows the worst images. `bands`, `rescale` and
    `tile` are as in `predict`.
    """
    from raysegda.data.dataset import Dataset
    from raysegda.models.suiting import Reading, suited_to

    data, reading = Dataset(dataset), Reading(bands, rescale, tile)
    save_plot = _saver("--plot", plot, ".png", ".pdf", ".svg")
    save_rows = _saver("--per-image", per_image, ".csv")
    save_report = _saver("--report", report, ".html", ".htm")

    from raysegda.inference.scoring import per_image_csv, score
    from raysegda.runs.resolve import check_dataset

    loaded = suited_to(load_model(model, inference), data, reading)
    data = data.in_class_order(loaded.classes)
    check_dataset(data, loaded.classes, str(model), needs_labels=True)
    data.verify()
    with progress_bar("Evaluating", len(data)) as advance:
        scores, images = score(loaded, data, advance)
    if save_rows:
        save_rows(per_image_csv(images))
    if save_plot:
        from raysegda.inference.confusion_plot import confusion_plot

        save_plot(confusion_plot(scores, Path(str(plot)).suffix[1:].lower()))
    if save_report:
        from raysegda.inference.evaluation_report import evaluation_report

        save_report(evaluation_report(str(model), loaded, data, scores, images))
    return scores


def _saver(
    option: str, file: PathLike | None, *suffixes: str
) -> Callable[[bytes | str], None] | None:
    """Refuses now a file that could not be written later."""
    from raysegda.storage.files import make_directory
    from raysegda.storage.outputs import Outputs

    if not file:
        return None
    path = local(file)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option}: {path} must be a file that ends in {', '.join(suffixes)}.")
    outputs = Outputs(path.parent, option)
    outputs.check([path.name])
    make_directory(path.parent)
    return partial(outputs.write, path.name)


def predict(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    inference: Inference | None = None,
    *,
    overlays: bool = False,
    confidence: bool = False,
    values: PathLike | None = None,
    submission: str | None = None,
    bands: Sequence[int] | None = None,
    rescale: bool = False,
    tile: int | None = None,
) -> Predictions:
    """Write `out/<stem>.png`, of class indices, for files, folders and prepared datasets.

    `out/legend.csv` names the classes. `overlays` adds coloured pictures in `out/overlays`, and
    `confidence` each pixel's probability in `out/confidence`. `values` is a prepared dataset, whose
    own mask values or colours replace the indices. `submission` names a benchmark, and adds the zip
    file for its test server. No file is replaced that raysegda did not write.

    A georeferenced or very large image gives `out/<stem>.tif`. `bands` are the images' bands that
    stand for the model's, `rescale` scales them by their own statistics, and `tile` is the side of
    the windows in which larger images are segmented.
    """
    from raysegda.data.dataset import Dataset
    from raysegda.inference import submission as submitting
    from raysegda.inference.prediction import MaskFolder, find_pictures, mask_values
    from raysegda.models.suiting import Reading
    from raysegda.storage.files import make_directory

    if values and submission:
        raise InputError("--submission writes the server's own values. Leave out --values.")
    reading = Reading(bands, rescale, tile)
    folder, like = local(out), Dataset(values) if values else None
    locations = [images] if isinstance(images, PathLike) else images
    pictures = find_pictures([str(location) for location in locations], folder)
    masks = MaskFolder(folder, pictures, overlays, confidence)
    if submission:
        submitting.check_pictures(submission, pictures)
        masks.outputs.check([submitting.zip_name(submission)])
    loaded = load_model(model, inference)
    if submission:
        submitting.check_classes(loaded.classes, model)
    table = mask_values(like, loaded.classes) if like else None
    make_directory(folder)
    with progress_bar("Predicting", len(pictures)) as advance:
        masks.write(loaded, table, advance, reading)
    archive = None
    if submission:
        archive = submitting.write_submission(submission, pictures, masks.outputs)
    return Predictions([folder / picture.mask_file for picture in pictures], archive)
