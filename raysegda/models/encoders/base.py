"""The interface of an encoder."""

from pathlib import Path

from torch import nn

from raysegda.errors import InputError
from raysegda.models.weights import Tensors, hub_file, read_tensors
from raysegda.storage.cache import fetched
from raysegda.storage.paths import locate

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Encoder(nn.Module):
    """`forward` maps N×3×H×W normalised images to a list of maps, finest first.

    `pretrained` is `model.pretrained`: true, false or the path of a file.
    """

    channels: list[int]  # of each map
    patch = 16  # the pixels that it is given for each of the detail head's tokens
    # For CUDA graphs: `forward` never waits for the GPU, and takes the same path each time.
    replayable = False

    def __init__(self, pretrained: bool | str) -> None:
        super().__init__()

    def backbone(self) -> nn.Module:
        """The pretrained layers, which learn at `optim.lr`. The rest learns like the head."""
        return self


def pretrained_tensors(pretrained: bool | str, repository: str) -> tuple[Tensors, Path]:
    file = (
        fetched(locate(pretrained))
        if isinstance(pretrained, str)
        else hub_file(repository, WEIGHT_FILES)
    )
    if not (tensors := read_tensors(file)):
        raise InputError(f"{file} is empty, so 0 tensors matched. Give the encoder's state_dict.")
    return tensors, file
