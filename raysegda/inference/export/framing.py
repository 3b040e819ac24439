"""From an image to the network's frame, in ONNX's operators: `Intake.scaled` and `fit_image`."""

import numpy as np

from raysegda.data.bands import MAX_MAGNITUDE, SENTINELS
from raysegda.data.images import VOID, Box, fitted_size
from raysegda.data.intake import Intake
from raysegda.inference.export.builder import DOUBLE, FLOAT, INT64, Builder, Value
from raysegda.inference.export.header import Header
from raysegda.inference.export.resizing import resized, resized_bytes, size_of

CHANNELS_FIRST = [0, 3, 1, 2]


def image_size(op: Builder, image: Value) -> Value:
    return op.Shape(image, start=1, end=3)


def frame_of(op: Builder, image: Value, header: Header) -> Value:
    """1×H×W×C to 1×C×h×w."""
    intake, box = header.intake, header.frame_size
    size = _frame_size(op, image_size(op, image), intake, box) if box else None
    if size and intake.low is None:
        frame = resized_bytes(op, image, size)
    else:
        frame = op.Transpose(image.to(FLOAT), perm=CHANNELS_FIRST)
    if intake.order != tuple(range(1, intake.count + 1)):
        frame = op.Gather(frame, np.subtract(intake.order, 1), axis=1)
    if intake.low is None:
        frame /= 255.0
    else:
        frame = _scaled(op, frame, intake)
        frame = resized(op, frame, size) if size else frame
    return resized(op, frame, op.Max(size_of(op, frame), header.min_side))


def with_void(op: Builder, mask: Value, image: Value, intake: Intake) -> Value:
    """255 where no band has data, as `predict` writes it."""
    if np.dtype(intake.dtype).kind == "u" and intake.nodata is None:
        return mask
    bands = op.ReduceSum(_present(op, image.to(FLOAT), intake).to(FLOAT), [3], keepdims=0)
    return op.Where(op.Greater(bands, 0.0), mask, np.uint8(VOID))


def _present(op: Builder, values: Value, intake: Intake) -> Value:
    present = op.Less(op.Abs(values), MAX_MAGNITUDE)
    for marker in dict.fromkeys([*SENTINELS, intake.nodata]):
        if marker is not None and abs(marker) < MAX_MAGNITUDE:
            present = op.And(present, op.Not(op.Equal(values, float(marker))))
    return present


def _scaled(op: Builder, values: Value, intake: Intake) -> Value:
    low, high = (np.array(ends, np.float32)[:, None, None] for ends in (intake.low, intake.high))
    values = (op.Where(_present(op, values, intake), values, low) - low) / (high - low)
    inside = op.Clip(values, 0.0, 1.0)
    excess = values - inside
    return inside + op.Sign(excess) * op.Log(op.Abs(excess) + 1.0)


def _frame_size(op: Builder, own: Value, intake: Intake, box: Box) -> Value:
    """In doubles, so that sizes round as they do in Python."""
    size, fitted = own.to(DOUBLE), op.constant(box).to(DOUBLE)
    if intake.to_scale and intake.image_size:
        zoom = np.float64(fitted_size(*intake.image_size, box)[0] / intake.image_size[0])
        differs = op.ReduceMax(op.Abs(own - intake.image_size[::-1]))
        zoomed = op.Max(op.Round(size * zoom), np.float64(1))
        fitted = op.Where(op.Greater(differs, 0), zoomed, fitted)
    # Twice, as `segment` fits the image into the size that it has when fitted into the box.
    for _ in range(2):
        longer = op.ReduceMax(fitted) / op.ReduceMax(size)
        shorter = op.ReduceMin(fitted) / op.ReduceMin(size)
        sides = op.Floor(size * op.Min(longer, shorter) + np.float64(0.5))
        fitted = op.Max(sides, np.float64(1))
    return fitted.to(INT64)
