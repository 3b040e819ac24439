"""Reading every shard and loading every set of weights once, before a cluster is kept waiting."""

from collections.abc import Sequence

import torch

from raysegda.config.experiment import Experiment
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.models.encoders import build_encoder
from raysegda.parts.assembly import plugged_in
from raysegda.parts.student import initial_student

# Not square, and not a size that a model is built for.
PROBE = (1, 3, 128, 192)


def check_inputs(experiments: Sequence[Experiment]) -> None:
    configs = [experiment.config for experiment in experiments]
    for entry in (entry for config in configs for entry in config.parts):
        plugged_in(entry)
    models = {(repr(e.config.model), e.config.feature_distance.weight > 0): e for e in experiments}
    for experiment in models.values():
        _check_model(experiment.config, len(experiment.classes))
    for location in {p for c in configs for p in (c.data.source, c.data.target, c.data.val) if p}:
        Dataset(location).verify()


@torch.no_grad()
def _check_model(config: Config, class_count: int) -> None:
    student = initial_student(config, class_count).eval()
    if config.feature_distance.weight and config.model.init:
        build_encoder(config.model, config.model.pretrained)
    try:
        student(torch.zeros(PROBE))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"model.encoder: {config.model.encoder} cannot segment an image of any size with these "
            f"model settings ({error}). Choose another encoder."
        ) from error
