"""An exported file as a model for `predict` and `evaluate`. Needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from raysegda.config.inference import Inference
from raysegda.data.bands import empty_pixels, missing
from raysegda.data.blending import segment_whole
from raysegda.data.images import Box
from raysegda.errors import InputError
from raysegda.inference.export.header import Header
from raysegda.inference.export.runtimes import OnnxRuntime, OpenVino, threads
from raysegda.storage.cache import fetched

Runtime = OnnxRuntime | OpenVino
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
        self,
        graph: bytes | Path,
        origin: object,
        runtime: type[Runtime] = OnnxRuntime,
        at_once: int = 1,
    ) -> None:
        """`at_once` threads may then segment an image each."""
        self.at_once, self._origin = at_once, origin
        with _blamed(f"{origin} cannot be loaded, and may be damaged"):
            self._masks = runtime(graph, at_once)
            # Read only if probabilities are wanted, and the same even if the file is replaced.
            self._content = np.memmap(graph, mode="r") if isinstance(graph, Path) else graph
        self.header = header = Header.read(self._masks.metadata, origin)
        self.classes, self.intake = header.classes, header.intake
        self.unscored: Sequence[str] = header.unscored
        self.trained_on = header.trained_on
        self._soft: Runtime | None = None
        self._starting = Lock()

    @classmethod
    def load(cls, path: Path, inference: Inference | None, images: int = 1) -> "ExportedModel":
        """`images` is how many are waiting, so that several may share the cores."""
        asked, usual = inference or Inference(), Inference()
        for key, problem in FIXED_AT_EXPORT.items():
            if getattr(asked, key) != getattr(usual, key):
                raise InputError(problem)
        at_once = max(min(images, threads(), MAX_AT_ONCE), 1)
        if not path.is_file():
            raise InputError(f"There is no file {path}. `raysegda export` writes one.")
        runtime = OpenVino if asked.runtime == "openvino" else OnnxRuntime
        return cls(fetched(path), path, runtime, at_once)

    def segment(self, image: np.ndarray) -> np.ndarray:
        """As `TrainedModel.segment`."""
        if tile := self._tile(image):
            return segment_whole(self.probabilities, image, tile)[0]
        # The file's own mask has no class where there is no data.
        has_gaps = empty_pixels(image, self.intake.nodata) is not None
        return self._outputs(image, has_gaps)[0]

    def mask_in_the_file(self, image: np.ndarray) -> np.ndarray:
        """What any other program gets from it."""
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
        """The mask; and, if `soft`, the probabilities."""
        with _blamed(f"{self._origin} fails on an image of {image.shape[1]}×{image.shape[0]}"):
            run = self._with_probabilities() if soft else self._masks
            return [output[0] for output in run(self.as_input(image))]

    def _with_probabilities(self) -> Runtime:
        # Imported late, as `onnx` takes longer to load than a mask does to make.
        from raysegda.inference.export.pipeline import with_probabilities

        with self._starting:
            if self._soft is None:
                graph = with_probabilities(bytes(self._content), self.header)
                self._soft = type(self._masks)(graph, self.at_once)
            return self._soft


@contextmanager
def _blamed(problem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no nearer base.
        raise InputError(f"{problem}: {' '.join(str(error).split())[:500]}") from error
