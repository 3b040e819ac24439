"""Bilinear resizing in ONNX's operators. A size is a value of height and width."""

import numpy as np

from raysegda.inference.export.builder import DOUBLE, FLOAT, INT64, UINT8, Builder, Value


def size_of(op: Builder, maps: Value) -> Value:
    return op.Shape(maps, start=2)


def resized(op: Builder, maps: Value, size: Value, corners: bool = False) -> Value:
    mode = "align_corners" if corners else "half_pixel"
    shape = op.Concat(op.Shape(maps, end=2), size, axis=0)
    return op.Resize(maps, None, None, shape, mode="linear", coordinate_transformation_mode=mode)


def resized_bytes(op: Builder, image: Value, size: Value) -> Value:
    """OpenCV's bilinear resize of 1×H×W×C uint8, with its fixed-point rounding, as 1×C×h×w.

    In a dark photo, rounding any other way changes one pixel of the mask in 200.
    """
    own = op.Shape(image, start=1, end=3)
    rows, columns = (_opencv_neighbours(op, own[axis], size[axis]) for axis in (0, 1))
    (above, below, down), (left, right, across) = rows, columns
    across = op.Unsqueeze(across, [1, 2])

    def term(row: Value, weight: Value) -> Value:
        lines = op.Transpose(op.Squeeze(image, [0])[row], perm=[1, 2, 0])  # W×C×h
        line = lines[left].to(FLOAT) * op.Sub(2048.0, across) + lines[right].to(FLOAT) * across
        return op.Floor(op.Floor(line * 2.0**-4) * (weight * 2.0**-16))

    total = term(above, op.Sub(2048.0, down)) + term(below, down)
    return op.Unsqueeze(op.Transpose(op.Floor((total + 2.0) * 0.25), perm=[1, 2, 0]), [0])


def _opencv_neighbours(op: Builder, length: Value, target: Value) -> list[Value]:
    """As `_neighbours`, but in 2048ths, and with OpenCV's mix of doubles and floats."""
    half, step = np.float64(0.5), length.to(DOUBLE) / target.to(DOUBLE)
    positions = ((op.Range(0, target, 1).to(DOUBLE) + half) * step - half).to(FLOAT)
    before = op.Floor(positions)
    ends = [op.Clip(end, 0.0, length.to(FLOAT) - 1.0).to(INT64) for end in (before, before + 1.0)]
    return [*ends, op.Round((positions - before) * 2048.0)]


def upsampled_argmax(op: Builder, logits: Value, size: Value, corners: bool) -> Value:
    """The argmax after a bilinear resize to `size`, which is never made.

    A class that wins at four neighbouring logits wins everywhere between them. So only the pixels
    along the outlines are interpolated.
    """
    own = size_of(op, logits)
    scores = op.Transpose(op.Flatten(logits, axis=2))  # a row for each place
    winners = op.Reshape(op.ArgMax(scores, axis=1), op.Concat([1, 1], own, axis=0)).to(FLOAT)
    highest, lowest = (
        op.MaxPool(maps, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
        for maps in (winners, op.Neg(winners))
    )
    rows, columns = (_neighbours(op, own[axis], size[axis], corners) for axis in (0, 1))

    def enlarged(maps: Value) -> Value:
        wide = op.Gather(op.Reshape(maps, own), columns[0], axis=1)
        return op.Reshape(wide[rows[0]], [-1])

    # The first pixel always counts, as runtimes are unsteady with empty tensors.
    outline = op.NonZero(enlarged(op.Greater(highest + lowest, 0.0)))
    disputed = op.Concat([0], op.Reshape(outline, [-1]), axis=0)
    y = disputed / size[1]
    x = disputed - y * size[1]
    (above, below, down), (left, right, across) = [v[y] for v in rows], [v[x] for v in columns]

    def between(first: Value, second: Value, share: Value) -> Value:
        return first + (second - first) * op.Unsqueeze(share, [1])

    upper, lower = (
        between(scores[start + left], scores[start + right], across)
        for start in (above * own[1], below * own[1])
    )
    settled = op.ArgMax(between(upper, lower, down), axis=1, keepdims=0).to(UINT8)
    mask = op.ScatterElements(enlarged(winners.to(UINT8)), disputed, settled)
    return op.Reshape(mask, op.Concat([1], size, axis=0))


def _neighbours(op: Builder, length: Value, target: Value, corners: bool) -> list[Value]:
    """For each position after a linear resize: the two that it lies between, and how far along."""
    old, new = length.to(FLOAT), target.to(FLOAT)
    positions = op.Range(0.0, new, 1.0)
    if corners:
        positions *= (old - 1.0) / op.Max(new - 1.0, 1.0)
    else:
        positions = op.Relu((positions + 0.5) * (old / new) - 0.5)
    before = op.Min(op.Floor(positions), old - 1.0)
    after = op.Min(before + 1.0, old - 1.0)
    return [before.to(INT64), after.to(INT64), positions - before]
