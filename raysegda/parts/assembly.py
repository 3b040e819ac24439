"""Which parts a config turns on, in the order they act."""

from torch import nn

from raysegda.parts.base import Context, Part, seed_torch
from raysegda.parts.classmix import ClassMix
from raysegda.parts.confidence import ConfidenceWeight
from raysegda.parts.contrast import PixelContrast
from raysegda.parts.feature_distance import FeatureDistance
from raysegda.parts.fourier import FourierAdaptation
from raysegda.parts.photometric import Photometric
from raysegda.parts.prn import Prn
from raysegda.parts.teacher import Teacher
from raysegda.seeding import generator


def assemble(context: Context) -> nn.ModuleDict:
    """The names are the parts' keys in checkpoints."""
    config = context.config
    adapts = config.teacher.enabled
    choices: list[tuple[str, type[Part], bool]] = [
        ("fourier", FourierAdaptation, config.fourier.enabled),
        ("teacher", Teacher, adapts),
        ("confidence", ConfidenceWeight, adapts),
        ("prn", Prn, config.prn.enabled),
        ("classmix", ClassMix, adapts and config.mix.classmix),
        ("photometric", Photometric, adapts),
        ("contrast", PixelContrast, config.contrast.weight > 0),
        ("feature_distance", FeatureDistance, config.feature_distance.weight > 0),
    ]
    parts = nn.ModuleDict()
    for name, kind, enabled in choices:
        if enabled:
            seed_torch(generator(config.seed, 0, 0, f"init {name}"))
            parts[name] = kind(context)
    return parts
