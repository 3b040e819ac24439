"""Making an exported file, and checking it in ONNX Runtime before anyone relies on it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import onnx

from raysegda.config.inference import Inference
from raysegda.config.types import AUTO
from raysegda.data.bands import empty_pixels
from raysegda.data.images import VOID, Box
from raysegda.data.intake import Intake
from raysegda.data.metrics import class_iou, confusion_matrix
from raysegda.data.scenes import draw_scene
from raysegda.errors import InputError
from raysegda.inference.export import pipeline
from raysegda.inference.export.header import Header
from raysegda.inference.export.images import Image
from raysegda.inference.export.model import ExportedModel
from raysegda.inference.export.network import traced
from raysegda.inference.export.quantisation import quantised
from raysegda.inference.export.runtimes import OnnxRuntime
from raysegda.models.trained import MIN_SIDE, TrainedModel
from raysegda.models.windows import sliding

# Wide and even, tall and odd, and a sliver. None is the size at which the network is traced.
CHECKED_SIZES = (640, 384), (211, 333), (517, 29)
MIN_AGREEMENT, MIN_INT8_AGREEMENT = 99.5, 90.0
# Of 255, on average. A mask of one class would agree whatever the graph computed.
MAX_CONFIDENCE_ERROR = 1.0
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the nodes
NEW_FILE = "The exported graph"


@dataclass(frozen=True)
class Int8Change:
    """What 8 bits changed, against the same export in fp32. Shares are in percent."""

    calibrated_on: int
    compared_on: int
    held_out: bool  # whether those were other images
    agreement: float
    iou: dict[str, float]  # between the two masks, for each class that either has
    fp32_bytes: int
    fp32_seconds: float  # for an image, on this machine
    seconds: float


class Exporter:
    """`content` is the file, and `agreement` the least share of pixels that equal the model's."""

    def __init__(self, model: TrainedModel, window: Box | None = AUTO) -> None:
        size = sum(tensor.nbytes for tensor in model.network.state_dict().values())
        if size > MAX_BYTES:
            raise InputError(
                f"The weights take {size / 1e9:.1f} GB, and one ONNX file holds 2. "
                "`raysegda distill` trains a smaller model."
            )
        self._header = Header(
            classes=model.classes,
            unscored=list(model.unscored),
            trained_on=model.trained_on,
            intake=model.intake,
            frame_size=model.frame_size,
            min_side=MIN_SIDE,
            window=model.window if window == AUTO else window,
            align_corners=model.architecture.align_corners,
        )
        self._network = traced(model.network.cpu())
        self.content = self._packed(self._network)
        exact = Inference(window=self._header.window, precision="fp32")
        self.agreement = _checked(replace(model, inference=exact), self.content)

    def _packed(self, network: onnx.ModelProto) -> bytes:
        return pipeline.whole(network, self._header).SerializeToString()

    def quantise(self, calibration: Sequence[Image], others: Sequence[Image]) -> Int8Change:
        """`others` show what changed. Without any, the images of the calibration must."""
        exact = ExportedModel(self.content, NEW_FILE)
        content = self._packed(quantised(self._network, self._frames(exact, calibration)))
        models, classes = (exact, ExportedModel(content, NEW_FILE)), self._header.classes
        matrix, seconds = np.zeros((len(classes),) * 2, np.int64), []
        for read in (compared := others or calibration):
            image = read()
            masks, times = zip(*(_timed(model, image) for model in models), strict=True)
            matrix += confusion_matrix(masks[0], masks[1], len(classes))
            seconds.append(times)
        agreement = float(100 * matrix.trace() / matrix.sum())
        if agreement < MIN_INT8_AGREEMENT:
            raise InputError(
                f"With 8 bits this model keeps only {agreement:.1f}% of its pixels' classes, so "
                "nothing was written. Leave out --int8."
            )
        iou = zip(classes, class_iou(matrix, full=100).tolist(), strict=True)
        change = Int8Change(
            len(calibration),
            len(compared),
            bool(others),
            agreement,
            {name: value for name, value in iou if not np.isnan(value)},
            len(self.content),
            *np.median(seconds, axis=0).tolist(),
        )
        self.content = content
        return change

    def _frames(self, model: ExportedModel, images: Sequence[Image]) -> Iterator[np.ndarray]:
        """What the network sees of each image; of its windows, one."""
        graph = pipeline.until_the_network(self._network, self._header)
        framed, rng = OnnxRuntime(graph.SerializeToString()), np.random.default_rng(0)
        for read in images:
            (frame,) = framed(model.as_input(read()))
            if window := self._header.window:
                windows = sliding(frame.shape[2:], window[::-1])
                rows, columns = windows[rng.integers(len(windows))]
                frame = np.ascontiguousarray(frame[..., rows, columns])
            yield frame


def _timed(model: ExportedModel, image: np.ndarray) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return model.segment(image), time.perf_counter() - start


def _checked(model: TrainedModel, content: bytes) -> float:
    """The trace follows one size through the network, and may have missed a branch for others."""
    exported, shares = ExportedModel(content, NEW_FILE), []
    for seed, size in enumerate(CHECKED_SIZES):
        image = _generated(model.intake, size, seed)
        mask, confidence = model.segment_with_confidence(image)
        if (empty := empty_pixels(image, model.intake.nodata)) is not None:
            mask[empty] = VOID
        shares.append(100 * float(np.mean(mask == exported.mask_in_the_file(image))))
        error = cv2.absdiff(confidence, exported.segment_with_confidence(image)[1]).mean()
        if shares[-1] < MIN_AGREEMENT or error > MAX_CONFIDENCE_ERROR:
            raise InputError(
                f"The exported graph differs from the model on an image of {size[0]}×{size[1]}: "
                f"{shares[-1]:.1f}% of the pixels agree, and confidences are {error / 2.55:.1f} "
                "points apart. Nothing was written. The network probably branches on the size of "
                "its input. `raysegda distill` trains one that does not."
            )
    return min(shares)


def _generated(intake: Intake, size: Box, seed: int) -> np.ndarray:
    """A street scene in the model's bands and range."""
    rng = np.random.default_rng(seed)
    scene = cv2.resize(draw_scene(rng, night=False)[0], size)
    if intake.low is None or intake.high is None:
        return scene
    image, kind = np.zeros((*size[::-1], intake.count)), np.dtype(intake.dtype)
    for channel, (band, low, high) in enumerate(
        zip(intake.order, intake.low, intake.high, strict=True)
    ):
        image[..., band - 1] = low + (high - low) * scene[..., channel % 3] / 255
    return image.astype(kind)
