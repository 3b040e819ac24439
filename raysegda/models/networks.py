"""The network that an architecture stands for."""

from raysegda.config.schema import Architecture
from raysegda.models.foreign.network import Description, ForeignSegmenter
from raysegda.models.hrda import Hrda
from raysegda.models.segmenter import Segmenter
from raysegda.models.stored import StoredModel
from raysegda.models.tokenised import TokenSegmenter
from raysegda.models.weights import load_exactly


def build_network(
    architecture: Architecture, class_count: int, pretrained: bool | str = False
) -> Segmenter:
    kind = TokenSegmenter if architecture.head == "detail" else Segmenter
    return (Hrda if architecture.hrda else kind)(architecture, class_count, pretrained)


def empty_like(stored: StoredModel, architecture: Architecture) -> Segmenter:
    """A network for the tensors of `stored`, with these settings."""
    if architecture.head == "own":
        return ForeignSegmenter(architecture, len(stored.classes), Description.of(stored.tensors))
    return build_network(architecture, len(stored.classes))


def load_network(stored: StoredModel, origin: object) -> Segmenter:
    network = empty_like(stored, stored.architecture)
    load_exactly(network, stored.tensors, origin)
    return network
