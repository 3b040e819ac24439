"""Sliding windows, for HRDA's detail scale and for inference."""

from collections.abc import Iterable, Sequence
from itertools import product

from torch import Tensor

Window = tuple[slice, slice]  # rows, columns


def sliding(size: Sequence[int], window: Sequence[int]) -> list[Window]:
    """Windows that overlap by half, the last shifted inside. Sizes are height, width."""

    def spans(length: int, side: int) -> list[slice]:
        last = max(length - side, 0)
        return [slice(s, min(s + side, length)) for s in [*range(0, last, side // 2), last]]

    return list(product(spans(size[0], window[0]), spans(size[1], window[1])))


def shrunk(window: Window, stride: int) -> Window:
    rows, columns = (slice(span.start // stride, span.stop // stride) for span in window)
    return rows, columns


def cut(maps: Tensor, window: Window) -> Tensor:
    return maps[..., window[0], window[1]]


def average(pieces: Iterable[Tensor], windows: Sequence[Window]) -> Tensor:
    """The mean of N×C×h×w pieces that lie at `windows`."""
    size = windows[-1][0].stop, windows[-1][1].stop
    for index, (piece, window) in enumerate(zip(pieces, windows, strict=True)):
        if index == 0:
            total, count = piece.new_zeros(*piece.shape[:2], *size), piece.new_zeros(size)
        cut(total, window).add_(piece)
        cut(count, window).add_(1)
    return total.div_(count)
