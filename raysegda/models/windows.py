"""Sliding windows, for HRDA's detail scale and for inference."""

from collections.abc import Iterable, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.models.layers import added

Window = tuple[slice, slice]  # rows, columns


def sliding(size: Sequence[int], window: Sequence[int]) -> list[Window]:
    """Windows that overlap by half, the last shifted inside. Sizes are height, width."""

    def spans(length: int, side: int) -> list[slice]:
        if length <= side:
            return [slice(0, length)]
        last, step = length - side, side // 2
        # A range over the starts themselves would tie an exported graph to the example's size.
        starts = [index * step for index in range(-(-last // step))]
        return [slice(start, start + side) for start in [*starts, last]]

    return list(product(spans(size[0], window[0]), spans(size[1], window[1])))


def shrunk(window: Window, stride: int) -> Window:
    rows, columns = (slice(span.start // stride, span.stop // stride) for span in window)
    return rows, columns


def cut(maps: Tensor, window: Window) -> Tensor:
    return maps[..., window[0], window[1]]


def average(pieces: Iterable[Tensor], windows: Sequence[Window]) -> Tensor:
    """The mean of N×C×h×w pieces that lie at `windows`."""
    size = windows[-1][0].stop, windows[-1][1].stop
    if torch.compiler.is_exporting():  # Adding in place would become a scatter, which is slow.
        padded = [
            F.pad(
                torch.cat([piece, torch.ones_like(piece[:, :1])], 1),
                (columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop),
            )
            for piece, (rows, columns) in zip(pieces, windows, strict=True)
        ]
        total = added(padded)
        return total[:, :-1] / total[:, -1:]
    for index, (piece, window) in enumerate(zip(pieces, windows, strict=True)):
        if index == 0:
            total, count = piece.new_zeros(*piece.shape[:2], *size), piece.new_zeros(size)
        cut(total, window).add_(piece)
        cut(count, window).add_(1)
    return total.div_(count)
