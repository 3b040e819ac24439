"""Checking a config against its data, and replacing every `auto` with a value."""

import math
from pathlib import Path

import numpy as np

from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings, as_settings, build
from raysegda.config.rules import check_combination
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.data.dataset import Dataset, absolute
from raysegda.errors import InputError, refuse, suggestion
from raysegda.files import file_sha256

# DAFormer's values, and the sizes it chose them for.
PAPER_LR, PAPER_STEPS = 6e-5, 40_000
RARE_FRAME_SHARE = 3000 / (1914 * 1052)
RARE_CROP_SHARE = 1500 / 512**2
MAX_LR_BOOST = 8
EVALUATIONS = 10
WEIGHT_KEYS = ("model.pretrained",)
MIN_EVALUATION_GAP = 250


def resolve(config: Config) -> Experiment:
    check_combination(config)
    datasets = open_datasets(config)
    classes = datasets["data.source"].manifest.classes
    for key, dataset in datasets.items():
        check_dataset(dataset, classes, "data.source", needs_labels=key != "data.target")

    settings = as_settings(config)
    automatic = _automatic(config, datasets["data.source"])
    settings |= {key: value for key, value in automatic.items() if settings[key] == AUTO}
    settings |= {key: dataset.location for key, dataset in datasets.items()}
    fingerprints = {key: dataset.manifest.fingerprint for key, dataset in datasets.items()}
    for key in WEIGHT_KEYS:
        if isinstance(settings[key], str):
            settings[key] = absolute(settings[key])
            fingerprints[key] = _weights_fingerprint(key, Path(settings[key]))
    resolved = build(Config, settings)
    _check_against_source(resolved, datasets["data.source"])
    return Experiment(resolved, classes, fingerprints)


def _weights_fingerprint(key: str, path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{key}: there is no file of weights at {path}. Check the path.")
    return file_sha256(path)


def open_datasets(config: Config) -> dict[str, Dataset]:
    datasets = {}
    for role in ("source", "target", "val"):
        if location := getattr(config.data, role):
            try:
                datasets[f"data.{role}"] = Dataset(location)
            except InputError as error:
                raise InputError(f"data.{role}: {error}") from error
    return datasets


def check_dataset(dataset: Dataset, classes: list[str], owner: str, needs_labels: bool) -> None:
    """`classes` are those of `owner`."""
    manifest = dataset.manifest
    if needs_labels and not any(manifest.class_pixels or []):
        raise InputError(
            f"{dataset.location} has no labelled pixels, so it can serve only as data.target. "
            "Prepare it again from a folder with images/ and labels/."
        )
    if manifest.classes and manifest.classes != classes:
        raise InputError(
            f"The classes of {dataset.location} ({', '.join(manifest.classes)}) are not those of "
            f"{owner} ({', '.join(classes)}). Prepare all datasets with one classes file."
        )


def _automatic(config: Config, source: Dataset) -> Settings:
    steps, (width, height) = config.train.steps, config.data.crop
    areas = source.index["width"].to_numpy().astype(np.int64) * source.index["height"].to_numpy()
    # A frame as high as the crop and twice as wide is DAFormer's Cityscapes.
    frame = [max(width, 2 * height), height]
    return {
        "data.source_size": frame,
        "data.target_size": frame,
        "rare_class.min_pixels": round(RARE_FRAME_SHARE * float(np.median(areas))),
        "rare_class.min_crop_pixels": round(RARE_CROP_SHARE * width * height),
        "feature_distance.classes": _small_classes(source),
        # A short run must cover the distance in fewer steps.
        "optim.lr": PAPER_LR * min(max(math.sqrt(PAPER_STEPS / steps), 1), MAX_LR_BOOST),
        "train.groups": config.train.workers,
        "train.evaluate_every": max(steps // EVALUATIONS, MIN_EVALUATION_GAP),
    }


def _small_classes(source: Dataset) -> list[str]:
    """Things are told from stuff by size: they cover no more than an even share of the pixels."""
    pixels = np.array(source.manifest.class_pixels)
    small = pixels <= pixels[pixels > 0].mean()
    return [name for name, keep in zip(source.manifest.classes, small, strict=True) if keep]


def _check_against_source(config: Config, source: Dataset) -> None:
    classes = source.manifest.classes
    problems = [
        f"feature_distance.classes: {name} is not a class.{suggestion(name, classes)}"
        for name in config.feature_distance.classes
        if name not in classes
    ]
    rare = config.rare_class
    if rare.enabled and source.class_pixels_per_image().max() <= rare.min_pixels:
        problems.append(
            f"rare_class.min_pixels: no image has over {rare.min_pixels} pixels of a class. "
            "Lower it."
        )
    refuse(f"The settings do not suit {source.location}:", problems)
