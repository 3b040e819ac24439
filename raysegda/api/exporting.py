"""Taking a model out as one ONNX file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.api.arguments import PathLike, local
from raysegda.api.inference import is_exported
from raysegda.api.saving import file_saver
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.inference.export.writing import Int8Change


@dataclass(frozen=True)
class Export:
    path: Path
    bytes: int
    # The least percentage of pixels, at the sizes tried, that the fp32 graph and the model share.
    agreement: float
    int8: Int8Change | None


def export(
    model: PathLike,
    out: PathLike,
    *,
    int8: PathLike | Sequence[PathLike] | None = None,
    window: int | tuple[int, int] | str | None = "auto",
) -> Export:
    """Write the ONNX file `out`, which takes an image of any size and gives its mask.

    It is written only once it has given the model's masks in ONNX Runtime. `int8` is files, folders
    or prepared datasets of target images, on which to calibrate 8-bit weights and activations.
    `window` is as in `Inference`.
    """
    from raysegda.config.inference import Inference
    from raysegda.config.loading import build
    from raysegda.inference.pictures import pictures_at
    from raysegda.tracking.home import local_model

    if is_exported(model):
        raise InputError(f"{model} is exported already. Give the model that it was made from.")
    inference = build(Inference, {"window": window})
    locations = [int8] if isinstance(int8, PathLike) else int8 or []
    pictures = [p for place in locations for p in pictures_at(str(place), local(out))]
    save = file_saver("--out", out, ".onnx")

    from raysegda.inference.export.images import chosen
    from raysegda.inference.export.writing import Exporter
    from raysegda.models.trained import TrainedModel

    loaded = TrainedModel.load(local_model(str(model)))
    images = chosen(pictures, loaded.intake) if pictures else None
    exporter = Exporter(loaded, inference.window)
    change = exporter.quantise(*images) if images else None
    save(exporter.content)
    return Export(local(out), len(exporter.content), exporter.agreement, change)
