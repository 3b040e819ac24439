"""The Python interface. Each command of the CLI is a call to one of these functions.

They raise `raysegda.errors.InputError` for input that cannot be used, before spending compute, and
`TrainingError` for a run that failed. Heavy imports are inside the functions, after the settings
are checked, so that a typo is reported at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.data.dataset import Manifest
    from raysegda.engine.evaluation import Scores
    from raysegda.engine.run_directory import Result
    from raysegda.models.trained import TrainedModel
    from raysegda.sweep.directory import SweepState
    from raysegda.sweep.spec import Sweep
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


def prepare(kind: str, src: PathLike, out: PathLike, classes: PathLike | None = None) -> Manifest:
    """Write the images and labels in `src` to `out` as Parquet shards.

    `kind` is the layout of `src`. `classes` is a file of class names, needed with labels.
    """
    from raysegda.data.classes import read_classes
    from raysegda.data.folder import list_samples
    from raysegda.data.shards import write_dataset

    if kind != "folder":
        raise InputError(f"{kind} is not a known layout. Use folder: images/ and labels/.")
    names = read_classes(Path(classes)) if classes else []
    samples = list_samples(Path(src))
    if samples[0].label and not names:
        raise InputError(f"{src} has labels. Add --classes FILE, with one class name per line.")
    with _progress("Preparing", len(samples)) as advance:
        return write_dataset(samples, names, _local(out), advance)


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

    return TrainOutcome(*run_training(config, _local(out), register))


def plan_sweep(file: PathLike, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """The trials that `sweep` would run. Needs no data and no cluster."""
    from raysegda.sweep.spec import load_sweep

    return load_sweep(Path(file), overrides)


def sweep(
    file: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    register: str | None = None,
) -> SweepOutcome:
    """Run the sweep in `file`, or continue it, and register its best finished trial.

    Failed trials do not raise: look at the statuses in the outcome's `state.trials`.
    """
    planned = plan_sweep(file, overrides)

    from raysegda.sweep.directory import REPORT_FILE
    from raysegda.sweep.launch import run_sweep

    state, registration = run_sweep(planned, _local(out), register)
    return SweepOutcome(state, _local(out) / REPORT_FILE, registration)


def report(directory: PathLike) -> SweepOutcome:
    """Write the tables and report.html of a sweep, be it running, broken off or done."""
    from raysegda.sweep.directory import REPORT_FILE, SweepDirectory
    from raysegda.sweep.report import write_report

    path = _local(directory)
    return SweepOutcome(write_report(SweepDirectory(path)), path / REPORT_FILE, None)


def load_model(model: PathLike) -> TrainedModel:
    """Load a run's or sweep's directory, a models:/ URI, or a paper's released checkpoint."""
    from raysegda.files import MLFLOW_SCHEMES
    from raysegda.models.trained import TrainedModel

    if str(model).startswith(MLFLOW_SCHEMES):
        from raysegda.tracking.registry import fetch_weights

        model = fetch_weights(str(model))
    return TrainedModel.load(Path(model))


def evaluate(model: PathLike, dataset: PathLike) -> Scores:
    """Score `model` on every image of a prepared, labelled dataset, at native resolution."""
    from raysegda.data.dataset import Dataset

    data = Dataset(dataset)

    from raysegda.engine import evaluation
    from raysegda.engine.resolve import check_dataset

    loaded = load_model(model)
    check_dataset(data, loaded.classes, str(model), needs_labels=True)
    data.verify()
    with _progress("Evaluating", len(data)) as advance:
        return evaluation.evaluate(loaded, data, advance)


def predict(model: PathLike, images: PathLike, out: PathLike) -> list[Path]:
    """Write `out/<stem>.png`, of class indices, for an image or for each image in a folder."""
    from raysegda.engine.prediction import plan_masks, write_masks

    masks = plan_masks(Path(images), _local(out))
    loaded = load_model(model)
    with _progress("Predicting", len(masks)) as advance:
        write_masks(loaded, masks, advance)
    return list(masks.values())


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
        raise InputError(f"{path} is a URI. Give a directory, on a shared disk for a cluster.")
    return Path(path).expanduser()


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)
