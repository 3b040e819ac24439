"""Which parts a config turns on, in the order they act."""

from functools import partial
from typing import Any

from raysegda.config.loading import build
from raysegda.config.plugins import find_class
from raysegda.config.types import Section
from raysegda.data.seeding import generator
from raysegda.parts.adaptive import AdaptiveThreshold, ClassScores, NegativeLabels
from raysegda.parts.base import Context, Part, seed_torch
from raysegda.parts.classmix import ClassMix
from raysegda.parts.confidence import ConfidenceWeight
from raysegda.parts.contrast import PixelContrast
from raysegda.parts.diagnostics import Diagnostics
from raysegda.parts.dsu import Dsu
from raysegda.parts.dtu import DynamicTeacher
from raysegda.parts.feature_distance import FeatureDistance
from raysegda.parts.fourier import FourierAdaptation
from raysegda.parts.masking import MaskedConsistency
from raysegda.parts.photometric import Photometric
from raysegda.parts.prn import Prn
from raysegda.parts.strong_view import StrongView
from raysegda.parts.tcr import Tcr
from raysegda.parts.teacher import IntervalTeacher, Teacher

TEACHERS = {"ema": Teacher, "interval": IntervalTeacher, "dtu": DynamicTeacher}


def assemble(context: Context) -> None:
    """Fill `context.parts`. The names are the parts' keys in checkpoints."""
    config = context.config
    adapts, adaptive = config.teacher.enabled, config.pseudo.rule == "adaptive"
    choices: list[tuple[str, Any, object]] = [
        ("fourier", FourierAdaptation, config.fourier.enabled),
        ("dsu", Dsu, config.dsu.probability),
        ("teacher", TEACHERS[config.teacher.update], adapts),
        ("class_scores", ClassScores, adapts and (adaptive or config.tcr.keep)),
        ("pseudo", AdaptiveThreshold if adaptive else ConfidenceWeight, adapts),
        ("prn", Prn, config.prn.enabled),
        ("classmix", ClassMix, adapts and config.source.enabled and config.mix.classmix),
        ("augment", StrongView if config.strong_view.enabled else Photometric, adapts),
        ("tcr", Tcr, config.tcr.keep),
        ("negative", NegativeLabels, config.pseudo.negative_weight),
        ("contrast", PixelContrast, config.contrast.weight),
        ("feature_distance", FeatureDistance, config.feature_distance.weight),
        ("mic", MaskedConsistency, config.mic.weight),
    ]
    for number, entry in enumerate(config.parts):
        kind, options = plugged_in(entry)
        choices.append((f"plugin{number}", partial(kind, options=options), True))
    for name, make, enabled in [*choices, ("diagnostics", Diagnostics, adapts)]:
        if enabled:
            seed_torch(generator(config.seed, 0, 0, f"init {name}"))
            context.parts[name] = make(context)


def plugged_in(entry: dict[str, Any]) -> tuple[type[Part], Section]:
    kind = find_class("parts", entry.get("class"), Part)
    return kind, build(kind.Options, {k: v for k, v in entry.items() if k != "class"})
