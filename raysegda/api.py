"""The Python interface. Each command of the CLI is a call to one of these functions.

They raise `raysegda.errors.InputError` for input that cannot be used, before spending compute, and
`TrainingError` for a run that failed. Heavy imports are inside the functions, after the settings
are checked, so that a typo is reported at once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.errors import InputError, suggestion
from raysegda.progress import progress_bar
from raysegda.store_path import locate

if TYPE_CHECKING:
    from raysegda.config.inference import Inference
    from raysegda.data.dataset import Dataset
    from raysegda.engine.evaluation import Scores
    from raysegda.engine.run_directory import Result
    from raysegda.engine.submission import Submission
    from raysegda.models.trained import TrainedModel
    from raysegda.sweep.spec import Sweep
    from raysegda.sweep.state import SweepState
    from raysegda.tracking.registry import Registration

PathLike = str | Path

DEMO_SPLITS = {"day": 128, "night_train": 128, "night_val": 32}


@dataclass(frozen=True)
class TrainOutcome:
    result: Result
    registration: Registration | None


@dataclass(frozen=True)
class SweepOutcome:
    state: SweepState
    report: Path
    registration: Registration | None


@dataclass(frozen=True)
class Predictions:
    masks: list[Path]
    submission: Submission | None


def prepare(
    kind: str, src: PathLike, out: PathLike, classes: PathLike | None = None
) -> dict[str, Dataset]:
    """Write the dataset in `src` to `out`, a directory or URI, as Parquet shards.

    `kind` is `folder`, whose labels need a `classes` file, or the name of a benchmark dataset.
    Returns the datasets by their folder in `out`, which is "" if the kind has no splits.
    """
    from raysegda.data.downloads import read_download
    from raysegda.data.folder import read_folder
    from raysegda.data.layouts import LAYOUTS
    from raysegda.data.preparation import write_datasets
    from raysegda.runtime.preparing import run_jobs

    kinds, root = ["folder", *LAYOUTS], _local(src).absolute()
    if kind not in kinds:
        raise InputError(f"{kind} is not one of {', '.join(kinds)}.{suggestion(kind, kinds)}")
    if kind == "folder":
        splits = [read_folder(root, _local(classes) if classes else None)]
    elif classes:
        raise InputError(f"{kind} has the 19 Cityscapes classes. Leave out --classes.")
    else:
        splits = read_download(kind, root)
    return write_datasets(splits, root, locate(out), run_jobs)


def train(
    configs: PathLike | Sequence[PathLike],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    register: str | None = None,
) -> TrainOutcome:
    """Train one run in `out`, or continue it.

    `configs` are presets or YAML files; later ones win. `overrides` maps dotted keys to values.
    `register` names the MLflow model that the result becomes a version of.
    """
    from raysegda.config.loading import load_config
    from raysegda.config.rules import check_combination

    config = load_config([configs] if isinstance(configs, PathLike) else configs, overrides)
    check_combination(config)

    from raysegda.runtime.launch import run_training

    return TrainOutcome(*run_training(config, locate(out), register))


def plan_sweep(
    file: PathLike, overrides: Mapping[str, Any] | None = None, presets: Sequence[str] = ()
) -> Sweep:
    """The trials that `sweep` would run. Needs no data and no cluster."""
    from raysegda.sweep.spec import load_sweep

    return load_sweep(_local(file), overrides, presets)


def sweep(
    file: PathLike,
    overrides: Mapping[str, Any] | None = None,
    presets: Sequence[str] = (),
    *,
    out: PathLike,
    register: str | None = None,
) -> SweepOutcome:
    """Run the sweep in `file`, or continue it, and register its best finished trial.

    `presets`, such as `laptop`, and `overrides` apply to every trial.
    Failed trials do not raise: look at the statuses in the outcome's `state.trials`.
    """
    planned = plan_sweep(file, overrides, presets)

    from raysegda.sweep.directory import REPORT_FILE
    from raysegda.sweep.launch import run_sweep

    state, registration = run_sweep(planned, locate(out), register)
    return SweepOutcome(state, locate(out) / REPORT_FILE, registration)


def report(directory: PathLike) -> SweepOutcome:
    """Write the tables and report.html of a sweep, be it running, broken off or done."""
    from raysegda.sweep.directory import REPORT_FILE, SweepDirectory
    from raysegda.sweep.report import write_report

    path = locate(directory)
    return SweepOutcome(write_report(SweepDirectory(path)), path / REPORT_FILE, None)


def load_model(model: PathLike, inference: Inference | None = None) -> TrainedModel:
    """Load a run's or sweep's directory, a models:/ URI, or a paper's released checkpoint.

    `inference` asks for sliding windows, flipping or several scales.
    """
    from raysegda.files import MLFLOW_SCHEMES
    from raysegda.models.trained import TrainedModel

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
        from raysegda.engine.confusion_plot import check_plot_file, save_confusion_plot

        check_plot_file(_local(plot))

    from raysegda.engine import evaluation
    from raysegda.engine.resolve import check_dataset

    loaded = load_model(model, inference)
    check_dataset(data, loaded.classes, str(model), needs_labels=True)
    data.verify()
    with progress_bar("Evaluating", len(data)) as advance:
        scores = evaluation.evaluate(loaded, data, advance)
    if plot:
        save_confusion_plot(_local(plot), scores)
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
    from raysegda.engine import submission as submitting
    from raysegda.engine.prediction import find_pictures, write_masks
    from raysegda.files import make_directory

    folder = _local(out)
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


def demo(out: PathLike = "runs/demo") -> SweepOutcome:
    """Generate day and night scenes, sweep PRN on them, and register the best model as `demo`."""
    from raysegda.data.scenes import CLASSES, write_scenes
    from raysegda.files import write_text

    scenes, shards = _local(out) / "scenes", _local(out) / "shards"
    write_text(scenes / "classes.txt", "\n".join(CLASSES) + "\n")
    for split, count in DEMO_SPLITS.items():
        write_scenes(scenes / split, count, split != "day", labelled=split != "night_train")
        prepare("folder", scenes / split, shards / split, scenes / "classes.txt")
    keys = ("data.source", "data.target", "data.val")
    data = {key: shards / split for key, split in zip(keys, DEMO_SPLITS, strict=True)}
    return sweep(Path(__file__).with_name("demo.yaml"), data, out=out, register="demo")


def ui(port: int = 5000) -> int:
    """Serve MLflow's UI for the store in use on 127.0.0.1, until interrupted."""
    from raysegda.tracking.store import Store

    return Store(create=False).serve_ui(port)


def _local(path: PathLike) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URI. Here it must be a local path.")
    return Path(path).expanduser()
