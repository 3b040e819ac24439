"""Loops over the pieces of an image, in ONNX's operators. The network sees one at a time."""

from collections.abc import Callable

from raysegda.data.blending import OVERLAP
from raysegda.data.images import MAX_PIXELS, Box
from raysegda.data.intake import SIZE_TOLERANCE, Intake
from raysegda.inference.export.builder import FLOAT, Builder, Value
from raysegda.inference.export.framing import image_size
from raysegda.inference.export.resizing import size_of

LARGEST_WHOLE = "largest_whole"  # the longest side of a map that is not cut into tiles

Scores = Callable[[Value], Value]  # a piece to 1×K×h×w of its own size


def in_windows(op: Builder, frame: Value, window: Box, classes: int, of_crop: Scores) -> Value:
    """`models.windows`: the mean over windows of a 1×C×h×w frame that overlap by half."""

    def along(maps: Value, axis: int, side: int, of_piece: Scores) -> Value:
        length = op.Shape(maps)[axis]
        last = op.Max(length - side, 0)
        starts = op.Min(op.Range(0, last + side // 2, side // 2), last)

        def placed(index: Value) -> Value:
            start = op.Reshape(starts[index], [1])
            return _placed(
                op, of_piece(op.Slice(maps, start, start + side, [axis])), start, last, axis
            )

        offsets = op.Range(0, length, 1) - op.Unsqueeze(starts, [1])
        inside = op.And(op.GreaterOrEqual(offsets, 0), op.Less(offsets, side)).to(FLOAT)
        cover = _laid(op, op.ReduceSum(inside, [0]), axis)
        return op.summed(op.Size(starts), _zeros(op, classes, size_of(op, maps)), placed) / cover

    return along(frame, 2, window[1], lambda rows: along(rows, 3, window[0], of_crop))


def in_tiles(op: Builder, image: Value, intake: Intake, classes: int, of_tile: Scores) -> Value:
    """`data.blending`: a 1×H×W×C map's probabilities, cross-faded between tiles if it is large."""
    tile = intake.tile_for((MAX_PIXELS, MAX_PIXELS))
    assert tile
    limit = op.constant(int(SIZE_TOLERANCE * max(tile))).named(LARGEST_WHOLE)
    longest = op.ReduceMax(image_size(op, image), keepdims=0)
    is_large = op.Greater(longest, limit)

    def along(pixels: Value, axis: int, usual: int, of_piece: Scores) -> Value:
        overlap, length = max(round(OVERLAP * usual), 1), op.Shape(pixels)[axis - 1]
        side = op.Where(is_large, usual, longest + overlap)
        starts = op.Range(0, op.Max(length - overlap, 1), side - overlap)
        last = op.Max(length - side, 0)
        # How far each tile has faded in at each pixel. It fades out as the next one does that.
        offsets = (op.Range(0, length, 1) - op.Unsqueeze(starts, [1])).to(FLOAT)
        is_first = op.Equal(op.Unsqueeze(starts, [1]), 0)
        risen = op.Where(is_first, 1.0, op.Clip((offsets + 0.5) / float(overlap), 0.0, 1.0))
        risen = op.Pad(risen, [0, 0, 1, 0])

        def placed(index: Value) -> Value:
            start = op.Reshape(op.Min(starts[index], last), [1])
            piece = of_piece(op.Slice(pixels, start, start + side, [axis - 1]))
            shares = op.Slice(risen[index] - risen[index + 1], start, start + side)
            return _placed(op, piece * _laid(op, shares, axis), start, last, axis)

        return op.summed(op.Size(starts), _zeros(op, classes, image_size(op, pixels)), placed)

    return along(image, 2, tile[1], lambda rows: along(rows, 3, tile[0], of_tile))


def _placed(op: Builder, piece: Value, start: Value, last: Value, axis: int) -> Value:
    """On zeros. `last` is the furthest that it could start."""
    return op.Pad(piece, op.Concat(start, last - start, axis=0), None, [axis])


def _laid(op: Builder, line: Value, axis: int) -> Value:
    return op.Reshape(line, [-1, 1] if axis == 2 else [-1])


def _zeros(op: Builder, classes: int, size: Value) -> Value:
    return op.ConstantOfShape(op.Concat([1, classes], size, axis=0))
