"""Using a trained model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.api.arguments import PathLike, local
from raysegda.api.saving import file_saver
from raysegda.errors import InputError, refuse
from raysegda.runtime.progress import progress_bar

if TYPE_CHECKING:
    from raysegda.config.inference import Inference
    from raysegda.data.metrics import Scores
    from raysegda.inference.export.model import ExportedModel
    from raysegda.inference.submission import Submission
    from raysegda.models.trained import TrainedModel


@dataclass(frozen=True)
class Predictions:
    masks: list[Path]
    submission: Submission | None
    videos: list[Path] = field(default_factory=list)  # of overlays


def is_exported(model: PathLike) -> bool:
    return str(model).lower().endswith(".onnx")


def load_model(
    model: PathLike, inference: Inference | None = None, *, at_once: int = 1
) -> TrainedModel | ExportedModel:
    """Load a run's or sweep's directory, a models:/ URI, a released checkpoint, or an ONNX file.

    `inference` asks for sliding windows, flipping or several scales. An exported file needs no
    torch, and shares the cores among up to `at_once` threads that call it.
    """
    from raysegda.storage.paths import locate
    from raysegda.tracking.home import local_model

    if is_exported(model):
        from raysegda.inference.export.model import ExportedModel

        return ExportedModel.load(locate(model), inference, at_once)
    if inference and inference.runtime != "auto":
        raise InputError(f"--runtime is for an exported file. Run `raysegda export {model}` first.")

    from raysegda.models.trained import TrainedModel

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
    save_plot = file_saver("--plot", plot, ".png", ".pdf", ".svg") if plot else None
    save_rows = file_saver("--per-image", per_image, ".csv") if per_image else None
    save_report = file_saver("--report", report, ".html", ".htm") if report else None

    from raysegda.inference.scoring import per_image_csv, score
    from raysegda.runs.resolve import check_dataset

    loaded = suited_to(load_model(model, inference, at_once=len(data)), data, reading)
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

    A video file gives `out/<stem>/000000.png` and so on, and with `overlays` a video of them.

    A georeferenced or very large image gives `out/<stem>.tif`. `bands` are the images' bands that
    stand for the model's, `rescale` scales them by their own statistics, and `tile` is the side of
    the windows in which larger images are segmented.
    """
    from raysegda.data.dataset import Dataset
    from raysegda.data.images import name_clashes
    from raysegda.inference import submission as submitting
    from raysegda.inference.prediction import MaskFolder, find_pictures, mask_values
    from raysegda.inference.video import Video, VideoMasks, is_video
    from raysegda.models.suiting import Reading
    from raysegda.storage.files import make_directory

    if values and submission:
        raise InputError("--submission writes the server's own values. Leave out --values.")
    reading = Reading(bands, rescale, tile)
    folder, like = local(out), Dataset(values) if values else None
    locations = dict.fromkeys(map(str, [images] if isinstance(images, PathLike) else images))
    videos = [Video(local(location)) for location in locations if is_video(location)]
    if videos and submission:
        raise InputError("--submission takes the benchmark's images, and no video.")
    clashes = name_clashes((video.path.stem, video.path) for video in videos)
    refuse("Their masks would overwrite one another:", clashes)
    pictures = find_pictures([place for place in locations if not is_video(place)], folder)
    masks = MaskFolder(folder, pictures, overlays, confidence)
    of_videos = [VideoMasks(video, masks.outputs, overlays, confidence) for video in videos]
    total = len(pictures) + sum(video.count for video in videos)
    if submission:
        submitting.check_pictures(submission, pictures)
        masks.outputs.check([submitting.zip_name(submission)])
    loaded = load_model(model, inference, at_once=total)
    if submission:
        submitting.check_classes(loaded.classes, model)
    table = mask_values(like, loaded.classes) if like else None
    make_directory(folder)
    with progress_bar("Predicting", total) as advance:
        frames = [mask for own in of_videos for mask in own.write(loaded, table, advance, reading)]
        masks.write(loaded, table, advance, reading)
    archive = None
    if submission:
        archive = submitting.write_submission(submission, pictures, masks.outputs)
    written = [folder / picture.mask_file for picture in pictures] + frames
    return Predictions(written, archive, [folder / v.overlay for v in of_videos if v.overlay])
