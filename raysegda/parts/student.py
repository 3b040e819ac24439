"""The student before its first step."""

from raysegda.config.schema import Config
from raysegda.data.seeding import generator
from raysegda.models.networks import build_network
from raysegda.models.segmenter import Segmenter
from raysegda.models.trained import read_model
from raysegda.models.tuning import limit_training
from raysegda.models.weights import load_exactly
from raysegda.parts.base import seed_torch
from raysegda.storage.paths import locate


def initial_student(config: Config, class_count: int) -> Segmenter:
    settings = config.model
    seed_torch(generator(config.seed, 0, 0, "init student"))
    student = build_network(settings, class_count, not settings.init and settings.pretrained)
    if settings.init:
        tensors = read_model(locate(settings.init)).tensors
        load_exactly(student, tensors, f"model.init ({settings.init})")
    limit_training(student.encoder.backbone(), settings.tune)
    if settings.frozen_norm:
        student.freeze_norms()
    return student
