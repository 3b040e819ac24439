"""Another library's network, behind the interface of ours."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.errors import InputError
from raysegda.models.encoders import Encoder
from raysegda.models.encoders.generic import subsample_first
from raysegda.models.foreign.libraries import LIBRARIES, Json, Library, Pieces
from raysegda.models.heads import Head, Output
from raysegda.models.layers import resize, stretch_to_multiple
from raysegda.models.segmenter import Segmenter
from raysegda.models.weights import Tensors

DESCRIPTION = "description"  # the tensor's name
TINY = 1e-7  # the least probability


class Description(BaseModel, frozen=True):
    """How to build and call the network.

    It is stored as a tensor, so a model's checksum and fingerprint cover it with the weights.
    """

    library: Literal["transformers", "smp", "factory"]
    config: Json
    files: dict[str, Json] = {}  # the model's own settings for preprocessing, to be written back
    bgr: bool = False
    grey: bool = False  # it takes one channel
    probabilities: bool = False  # it gives these, and not logits
    multiple: int = 1  # of the sides that it takes
    fixed_size: tuple[int, int] | None = None  # the only width and height that it takes
    channels: dict[int, int] = {}  # of the encoder's maps that serve as features, by position
    width: int = 0  # of what the classifier sees

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Description":
        try:
            return cls.model_validate_json(tensors[DESCRIPTION].numpy().tobytes())
        except (KeyError, ValueError) as error:
            raise InputError("The model does not describe its network. Import it again.") from error

    def as_tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self.model_dump_json().encode()), dtype=torch.uint8)

    def source(self) -> Library:
        return LIBRARIES[self.library](self.config)


def scores_in(output: Any) -> Tensor:
    """The main output, where a network also gives auxiliary ones."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in ("logits", "out") if key in output), output)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not (isinstance(output, Tensor) and output.ndim == 4 and output.is_floating_point()):
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise InputError(
            "The network must give N×K×h×w scores: alone, first of several, or as `logits` or "
            f"`out` of a mapping. It gave {found}."
        )
    return output


def _as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """One output is a binary model's, for the second of two classes."""
    scores = scores.float()
    if scores.shape[1] == 1:
        logits = scores.logit(TINY) if probabilities else scores
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return scores.clamp(min=TINY).log() if probabilities else scores


class OwnEncoder(Encoder):
    def __init__(self, pieces: Pieces, description: Description) -> None:
        super().__init__(False)
        self.network, self.encode = pieces.encoder, pieces.encode
        self.channels = list(description.channels.values())

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.encode(self.network, images))


class OwnHead(Head):
    def __init__(self, pieces: Pieces, description: Description) -> None:
        super().__init__()
        self.decoder, self.classifier = pieces.decoder, pieces.classifier
        self.upsamples, self.width = pieces.upsamples, description.width
        self.kept = list(description.channels)

    def forward(self, features: list[Tensor], images: Tensor) -> Output:
        hidden = self.decoder(features)
        scores = self.classifier(hidden)
        scores = resize(scores, images.shape[-2:]) if self.upsamples else scores
        return Output(_as_logits(scores, False), [features[i] for i in self.kept], hidden)


class WholeNetwork(Encoder):
    """One that cannot be taken apart stands as the encoder. Its one map is its scores."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(False)
        self.network, self.channels = network, []

    def forward(self, images: Tensor) -> list[Tensor]:
        return [scores_in(self.network(_row_major(images)))]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """It never becomes channels-last, where code that calls `view` fails."""
        return super()._apply(lambda tensor: _row_major(fn(tensor)), recurse)


def _row_major(tensor: Tensor) -> Tensor:
    """With one channel, `contiguous` keeps strides that a convolution takes for channels-last."""
    return tensor.contiguous().view(-1).view(tensor.shape)


class NoHead(Head):
    def __init__(self, description: Description) -> None:
        super().__init__()
        self.width, self.probabilities = 0, description.probabilities

    def forward(self, features: list[Tensor], images: Tensor) -> Output:
        logits = _as_logits(features[0], self.probabilities)
        return Output(logits, [], logits)


class ForeignSegmenter(Segmenter):
    def __init__(
        self,
        architecture: Architecture,
        class_count: int,
        description: Description,
        network: nn.Module | None = None,
    ) -> None:
        """`network` is taken apart. Without one, it has random weights."""
        library = description.source()
        network = library.build() if network is None else network
        theirs = network.state_dict(keep_vars=True)
        self._pieces: tuple[Encoder, Head]
        if pieces := library.pieces(network):
            subsample_first(pieces.encoder)
            self._pieces = OwnEncoder(pieces, description), OwnHead(pieces, description)
        else:
            self._pieces = WholeNetwork(network), NoHead(description)
        super().__init__(architecture, class_count, False)
        self.bgr, self.grey = description.bgr, description.grey
        self.multiple, self.fixed_size = description.multiple, description.fixed_size
        self.register_buffer(DESCRIPTION, description.as_tensor())
        ours = {id(tensor): key for key, tensor in self.state_dict(keep_vars=True).items()}
        self._names = {}
        for key, tensor in theirs.items():
            # An auxiliary head is never run. It is only kept, to be written back as it was.
            if id(tensor) not in ours:
                ours[id(tensor)] = f"unused_{key.replace('.', '_')}"
                self.register_buffer(ours[id(tensor)], tensor.detach())
            self._names[key] = ours[id(tensor)]

    def build(self, *arguments: Any) -> tuple[Encoder, Head]:
        return self._pieces

    def encoder_input(self, images: Tensor) -> Tensor:
        images = self.normalise(images)
        images = images.flip(1) if self.bgr else images
        images = images.mean(1, keepdim=True) if self.grey else images
        if self.fixed_size:
            return resize(images, self.fixed_size[::-1])
        return stretch_to_multiple(images, self.multiple) if self.multiple > 1 else images

    def library_weights(self) -> Tensors:
        """By the names that the library's own network has."""
        tensors = self.state_dict()
        return {theirs: tensors[ours] for theirs, ours in self._names.items()}
