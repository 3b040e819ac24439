"""From a config to an experiment: find its files, check them against it, and settle `auto`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.config.benchmarks import BENCHMARKS
from raysegda.config.experiment import OPERATIONAL_KEYS, SETTLING_KEYS, Experiment
from raysegda.config.loading import Settings, as_settings, build
from raysegda.config.parts import uses_target
from raysegda.config.rules import check_combination
from raysegda.config.schema import HRDA_MULTIPLE, Config
from raysegda.config.types import AUTO
from raysegda.data.dataset import Dataset
from raysegda.data.overlap import shared_images
from raysegda.errors import InputError, refuse, suggestion
from raysegda.runs import imagery
from raysegda.runs.automatic import resolve_automatic
from raysegda.storage.cache import fetched
from raysegda.storage.files import file_sha256
from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.models.stored import StoredModel


def resolve(config: Config, earlier: Experiment | None = None) -> Experiment:
    """`earlier` is what the run began as. It keeps the values that `auto` stood for then."""
    automatic: list[str] | None = [k for k, value in as_settings(config).items() if value == AUTO]
    if earlier:
        config, automatic = _continuing(config, earlier), earlier.automatic
    check_combination(config)
    datasets = open_datasets(config)
    sources = [dataset for key, dataset in datasets.items() if key.startswith("data.source")]
    files: Settings = {"data.source": [source.location for source in sources] or None}
    files |= {} if sources else {"data.source_weights": None}
    for key in ("data.labelled", "data.target", "data.val"):
        files[key] = datasets[key].location if key in datasets else None
    fingerprints = {key: dataset.manifest.fingerprint for key, dataset in datasets.items()}

    if isinstance(config.model.pretrained, str):
        path = files["model.pretrained"] = str(locate(config.model.pretrained))
        if not locate(path).is_file():
            raise InputError(f"model.pretrained: there is no file at {path}. Check the path.")
        fingerprints["model.pretrained"] = file_sha256(fetched(locate(path)))
    models = {}
    for key, location in config.given_models.items():
        files[key] = str(locate(location))
        with _naming(key):
            models[key], fingerprints[key] = describe_model(locate(location))
    owner, start = next(iter(models | datasets)), models.get("model.init")
    classes = models[owner].classes if models else datasets[owner].manifest.classes
    if (teacher := models.get("teacher.model")) and teacher.classes != classes:
        raise InputError(
            f"The classes of teacher.model ({', '.join(teacher.classes)}), or their order, are not "
            f"those of model.init ({', '.join(classes)}). Choose models with the same classes."
        )
    datasets = {key: dataset.in_class_order(classes) for key, dataset in datasets.items()}
    for key, dataset in datasets.items():
        check_dataset(dataset, classes, owner, needs_labels=key != "data.target")

    files |= imagery.settle(config, datasets, models)
    resolved = resolve_automatic(
        build(Config, as_settings(config) | files), datasets, start, classes
    )
    check_combination(resolved)
    labelled = [d for key, d in datasets.items() if key not in ("data.target", "data.val")]
    _check_against_data(resolved, classes, labelled)
    val, seen = datasets.get("data.val"), 0
    if val:
        _refuse_leak(val, datasets.get("data.labelled"))
        seen = len({name for source in sources for name in shared_images(val, source)})
    return Experiment(
        resolved, classes, fingerprints, start.mlflow_run_id if start else None, seen, automatic
    )


def _refuse_leak(val: Dataset, labelled: Dataset | None) -> None:
    refuse(
        "These images of data.val are also in data.labelled, so their labels would reach training. "
        "Remove them from one or the other:",
        shared_images(val, labelled) if labelled else [],
    )


def _continuing(config: Config, earlier: Experiment) -> Config:
    settings, saved = as_settings(config), as_settings(earlier.config)
    kept = saved.keys() if earlier.automatic is None else set(earlier.automatic)
    if earlier.automatic is not None and any(saved[k] != settings[k] for k in SETTLING_KEYS):
        kept = set()
    # The global batch stays, whatever the number of workers.
    kept = (kept - {*OPERATIONAL_KEYS, "train.precision"}) | {"train.groups"}
    settings |= {key: saved[key] for key in kept if settings[key] == AUTO}
    if earlier.automatic is None and not uses_target(earlier.config):
        settings["data.target"] = None  # Format 1 passed over a target that it did not train on.
    return build(Config, settings)


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def open_datasets(config: Config) -> dict[str, Dataset]:
    """A source-free run works where there is no source. Any run is scored on its target."""
    data, locations = config.data, config.data.locations
    for role in ("source", "target", "val") if data.benchmark and data.root else ():
        location = locate(str(data.root)) / getattr(BENCHMARKS[str(data.benchmark)], role)
        # A download may lack the validation split. The run then has no score, and says so.
        optional = role == "val" or (role == "target" and not uses_target(config))
        if not getattr(data, role) and (not optional or location.exists()):
            locations[f"data.{role}"] = str(location)
    datasets = {}
    for key in sorted(locations, key=lambda key: not key.startswith("data.source")):
        if config.source.enabled or not key.startswith("data.source"):
            with _naming(key):
                datasets[key] = Dataset(locations[key])
    return datasets


def describe_model(model: Path) -> tuple["StoredModel", str]:
    """The model without its tensors, and their hash."""
    # Imported late, so that bad data is reported without loading torch.
    from raysegda.models.stored import model_file

    file = model_file(model)
    return _describe_file(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=16)  # A sweep's trials mostly start from one model.
def _describe_file(file: Path, modified: int) -> tuple["StoredModel", str]:
    from raysegda.models.trained import read_model
    from raysegda.models.weights import weights_sha256

    stored = read_model(file)
    return replace(stored, tensors={}), weights_sha256(stored.tensors)


def check_dataset(dataset: Dataset, classes: list[str], owner: str, needs_labels: bool) -> None:
    """`classes` are those of `owner`."""
    manifest = dataset.manifest
    if needs_labels and not any(manifest.class_pixels or []):
        raise InputError(
            f"{dataset.location} has no labelled pixels, so it can serve only as data.target. "
            "Prepare it again from a folder with images/ and labels/."
        )
    if manifest.classes and sorted(manifest.classes) != sorted(classes):
        raise InputError(
            f"The classes of {dataset.location} ({', '.join(manifest.classes)}) are not those of "
            f"{owner} ({', '.join(classes)}). Prepare all datasets with one classes file."
        )


def _check_against_data(config: Config, classes: list[str], labelled: list[Dataset]) -> None:
    named = {
        "feature_distance.classes": config.feature_distance.classes,
        "data.unscored": config.data.unscored,
        "tcr.classes": config.tcr.classes or [],
        "tcr.companions": [name for team in config.tcr.companions for name in team],
    }
    problems = [
        f"{key}: {name} is not a class.{suggestion(name, classes)}"
        for key, names in named.items()
        for name in names
        if name not in classes
    ]
    rare = config.rare_class
    if rare.enabled and any(d.class_pixels_per_image().max() <= rare.min_pixels for d in labelled):
        problems.append(
            f"rare_class.min_pixels: no image has over {rare.min_pixels} pixels of a class. "
            "Lower it."
        )
    if config.model.hrda and any(side % HRDA_MULTIPLE for side in config.data.crop):
        problems.append(f"data.crop: HRDA needs sides that are multiples of {HRDA_MULTIPLE}.")
    refuse("The settings do not suit the data:", problems)
