"""The student before its first step."""

from raysegda.config.schema import Architecture, Config
from raysegda.data.seeding import generator
from raysegda.errors import refuse
from raysegda.models.networks import build_network, empty_like
from raysegda.models.segmenter import Segmenter
from raysegda.models.trained import read_model
from raysegda.models.tuning import limit_training
from raysegda.models.weights import load_exactly
from raysegda.parts.base import seed_torch
from raysegda.storage.paths import locate


def initial_student(config: Config, class_count: int) -> Segmenter:
    settings = config.model
    seed_torch(generator(config.seed, 0, 0, "init student"))
    if settings.init:
        start = read_model(locate(settings.init))
        _check_own_network(settings, start.architecture)
        student = empty_like(start, settings)
        load_exactly(student, start.tensors, f"model.init ({settings.init})")
    else:
        student = build_network(settings, class_count, settings.pretrained)
    limit_training(student.encoder.backbone(), settings.tune)
    if settings.frozen_norm:
        student.freeze_norms()
    return student


def _check_own_network(asked: Architecture, start: Architecture) -> None:
    keys = ("encoder", "head", "hrda") if "own" in (asked.head, start.head) else ()
    refuse(
        "Another library's network is trained as it is. Leave out these keys:",
        [
            f"model.{key} is {getattr(asked, key)}, and in model.init it is {getattr(start, key)}"
            for key in keys
            if getattr(asked, key) != getattr(start, key)
        ],
    )
