"""An exported file as a model for `predict` and `evaluate`. Needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from raysegda.config.inference import Inference
from raysegda.data.bands import missing
from raysegda.data.blending import segment_whole
from raysegda.data.images import Box
from raysegda.errors import InputError
from raysegda.inference.export.header import Header
from raysegda.inference.export.pipeline import with_probabilities
from raysegda.inference.export.runtimes import RUNTIMES, Run, import_openvino, threads
from raysegda.storage.cache import fetched

# Cores do more on an image each than on one together. Each image in flight takes memory.
MAX_AT_ONCE = 4
FIXED_AT_EXPORT = {
    "window": "--window is fixed in an exported file. Give it to `raysegda export`.",
    "flip": "--flip needs the trained model, not an exported file.",
    "scales": "--scales needs the trained model, not an exported file.",
    "precision": "--precision is fixed in an exported file. `raysegda export --int8` lowers it.",
}


class ExportedModel:
    def __init__(
        self, content: bytes, origin: object, runtime: str = "onnxruntime", at_once: int = 1
    ) -> None:
        """`at_once` threads may then segment an image each."""
        try:
            metadata = onnx.load_from_string(content).metadata_props
        except DecodeError as error:
            raise InputError(f"{origin} is damaged, or no ONNX file. Export it again.") from error
        self.header = header = Header.read({e.key: e.value for e in metadata}, origin)
        self.classes, self.trained_on, self.intake = (
            header.classes,
            header.trained_on,
            header.intake,
        )
        self.unscored: Sequence[str] = header.unscored
        self.at_once, self._content, self._origin = at_once, content, origin
        self._start, self._starting = RUNTIMES[runtime], Lock()
        self._runs: dict[bool, Run] = {}  # by whether it gives the probabilities too
        if runtime == "openvino":
            import_openvino()

    @classmethod
    def load(cls, path: Path, inference: Inference | None, images: int = 1) -> "ExportedModel":
        """`images` is how many are waiting, so that several may share the cores."""
        asked, usual = inference or Inference(), Inference()
        for key, problem in FIXED_AT_EXPORT.items():
            if getattr(asked, key) != getattr(usual, key):
                raise InputError(problem)
        at_once = max(min(images, threads(), MAX_AT_ONCE), 1)
        return cls(fetched(path).read_bytes(), path, asked.runtime, at_once)

    def segment(self, image: np.ndarray) -> np.ndarray:
        """As `TrainedModel.segment`."""
        if tile := self._tile(image):
            return segment_whole(self.probabilities, image, tile)[0]
        return self._outputs(image, False)[0]

    def segment_with_confidence(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if tile := self._tile(image):
            return segment_whole(self.probabilities, image, tile)
        mask, probabilities = self._outputs(image, True)
        return mask, np.rint(255 * probabilities.max(0)).astype(np.uint8)

    def probabilities(self, image: np.ndarray) -> np.ndarray:
        self.intake.check(image)
        return self._outputs(image, True)[1]

    def as_input(self, image: np.ndarray) -> np.ndarray:
        """1×H×W×C in the graph's type, which may be narrower than the image's."""
        kind = np.dtype(self.intake.dtype)
        if image.dtype != kind:
            image = np.ma.array(image, mask=missing(image, self.intake.nodata))
        values = self.intake.filled(image)
        if values.dtype != kind and kind.kind != "f":
            values = values.clip(np.iinfo(kind).min, np.iinfo(kind).max)
        return np.ascontiguousarray(values, kind)[None]

    def _tile(self, image: np.ndarray) -> Box | None:
        self.intake.check(image)
        return self.intake.tile_for(image.shape[1::-1])

    def _outputs(self, image: np.ndarray, soft: bool) -> list[np.ndarray]:
        try:
            with self._starting:
                if soft not in self._runs:
                    graph = (
                        with_probabilities(self._content, self.header) if soft else self._content
                    )
                    self._runs[soft] = self._start(graph, self.at_once)
            return [output[0] for output in self._runs[soft](self.as_input(image))]
        except Exception as error:  # ONNX Runtime's errors have no nearer base.
            cause = " ".join(str(error).split())[:500]
            raise InputError(
                f"{self._origin} fails on an image of {image.shape[1]}×{image.shape[0]}: {cause}"
            ) from error
