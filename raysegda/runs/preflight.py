"""Reading every shard and loading every set of weights once, before a cluster is kept waiting."""

from collections.abc import Sequence

import torch

from raysegda.config.experiment import Experiment
from raysegda.config.parts import acting
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fitted_size
from raysegda.errors import InputError, refuse
from raysegda.models.encoders import build_encoder
from raysegda.models.encoders.generic import AWKWARD_SIZE, SIZE_ERRORS
from raysegda.models.foreign.network import ForeignSegmenter
from raysegda.models.trained import MIN_SIDE, place
from raysegda.parts.assembly import plugged_in
from raysegda.parts.student import initial_student

# Larger sides are tried at this length plus their remainder, which is what networks trip on.
SHORT_SIDE, SIDE_PERIOD = 128, 64
FEATURE_PARTS = ("prn", "contrast", "feature_distance", "feature_loss")


def check_inputs(experiments: Sequence[Experiment]) -> None:
    configs = [experiment.config for experiment in experiments]
    for entry in (entry for config in configs for entry in config.parts):
        plugged_in(entry)
    models = {_what_is_tried(experiment.config): experiment for experiment in experiments}
    for experiment in models.values():
        _check_model(experiment.config, len(experiment.classes))
    for location in {path for config in configs for path in config.data.locations.values()}:
        Dataset(location).verify()


def _what_is_tried(config: Config) -> str:
    return repr((config.model, config.data, _feature_users(config)))


def _feature_users(config: Config) -> list[str]:
    """The keys that turn on a part which reads more of the network than its logits."""
    return [part.switch for part in acting(config) if part.name in FEATURE_PARTS]


def _check_foreign(config: Config, student: ForeignSegmenter) -> None:
    if not student.encoder.channels:
        refuse(
            f"{config.model.encoder} offers only its logits, and these need its features. "
            "Turn them off:",
            _feature_users(config),
        )
    if (size := student.fixed_size) and config.data.crop != size:
        raise InputError(
            f"{config.model.encoder} takes only images of {size[0]}×{size[1]} pixels. "
            f"Set data.crop=[{size[0]},{size[1]}]."
        )


def _sizes(config: Config) -> tuple[Box, Box]:
    """Small stand-ins for a training crop, and for the smallest image that is segmented whole."""
    data = config.data
    shortest = min(_shortest_side(path, data.target_size) for path in (data.target, data.val))
    height, width = (min(side, max(shortest, MIN_SIDE)) for side in AWKWARD_SIZE)
    crop = [min(side, SHORT_SIDE + side % SIDE_PERIOD) for side in data.crop]
    return (crop[0], crop[1]), (width, height)


def _shortest_side(location: str | None, box: Box | None) -> int:
    if not location:
        return max(AWKWARD_SIZE)
    index = Dataset(location).index
    sizes = set(zip(index["width"].to_pylist(), index["height"].to_pylist(), strict=True))
    return min(min(fitted_size(*size, box)) for size in sizes)


def _check_model(config: Config, class_count: int) -> None:
    """One pass of training and one of evaluation, on the CPU."""
    student, (crop, frame) = initial_student(config, class_count), _sizes(config)
    place(student, torch.device("cpu"))
    if isinstance(student, ForeignSegmenter):
        _check_foreign(config, student)
    elif config.feature_distance.weight and config.model.init:
        build_encoder(config.model, config.model.pretrained)
    bands = student.mean.shape[1]
    encoder = f"model.encoder: {config.model.encoder}"
    try:
        student(torch.zeros(min(config.data.batch, 2), bands, *crop[::-1])).logits.sum().backward()
    except SIZE_ERRORS as error:
        if "more than 1 value per channel" in str(error):
            raise InputError(
                f"{encoder} has BatchNorm layers that need two images at once. "
                "Set data.batch=2, or model.frozen_norm=true."
            ) from error
        raise InputError(
            f"{encoder} cannot train on crops of any size with these model settings ({error}). "
            "Choose another encoder, or a larger data.crop."
        ) from error
    try:
        with torch.no_grad():
            student.eval()(torch.zeros(1, bands, *frame[::-1]))
    except SIZE_ERRORS as error:
        raise InputError(
            f"{encoder} cannot segment an image of {frame[0]}×{frame[1]} pixels with these model "
            f"settings ({error}). Choose another encoder, or a larger data.target_size."
        ) from error
