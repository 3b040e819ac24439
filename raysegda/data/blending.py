"""Segmenting a large image in overlapping windows, whose probabilities are cross-faded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from raysegda.data.images import Box

OVERLAP = 1 / 8  # of a window's side

Probabilities = Callable[[np.ndarray], np.ndarray]  # an image to K×H×W float32


@dataclass(frozen=True)
class Span:
    """A window's extent along one axis."""

    seen: slice  # by the model. The last window is moved inside, to keep its size.
    start: int  # from where it counts
    before: int  # how many pixels it shares with the window before,
    after: int  # and with the one after

    @property
    def used(self) -> slice:
        """Within the window."""
        return slice(self.start - self.seen.start, None)

    @property
    def finished(self) -> slice:
        """`own`, within the window."""
        return slice(self.start - self.seen.start, self.own.stop - self.seen.start)

    @property
    def own(self) -> slice:
        """The part of the image that is finished once this window is added."""
        return slice(self.start, self.seen.stop - self.after)


def spans(length: int, side: int) -> list[Span]:
    overlap = max(round(OVERLAP * side), 1)
    starts = range(0, max(length - overlap, 1), side - overlap)
    return [
        Span(
            slice(max(min(start, length - side), 0), min(start + side, length)),
            start,
            overlap * (start > 0),
            overlap * (start < starts[-1]),
        )
        for start in starts
    ]


def _fade(earlier: np.ndarray, later: np.ndarray, axis: int) -> None:
    """In `later`'s first rows or columns."""
    count = earlier.shape[axis]
    share = ((np.arange(count, dtype=np.float32) + 0.5) / count).reshape(-1, *[1] * (2 - axis))
    shared = later[:, :count] if axis == 1 else later[:, :, :count]
    shared[:] = earlier + share * (shared - earlier)


def strips(
    pieces: Iterable[np.ndarray], rows: list[Span], columns: list[Span]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """From the windows' probabilities, row by row, to strips of the mask and of its confidence.

    Only the overlaps are kept from one window to the next, so the height costs no memory.
    """
    coming, above = iter(pieces), dict[int, np.ndarray]()
    for row in rows:
        height, left = row.own.stop - row.own.start, np.empty(0)
        mask, confidence = np.empty((2, height, columns[-1].own.stop), np.uint8)
        for number, column in enumerate(columns):
            piece = next(coming)[:, row.used, column.used]
            if column.before:
                _fade(left, piece, 2)
            piece, left = np.split(piece, [column.own.stop - column.own.start], 2)
            if row.before:
                _fade(above[number], piece, 1)
            above[number] = piece[:, height:].copy()
            best = piece[:, :height].max(0)
            # Backwards, so that the first of equals wins. argmax is slow along a first axis.
            for index in reversed(range(len(piece))):
                np.copyto(mask[:, column.own], index, "unsafe", piece[index, :height] == best)
            confidence[:, column.own] = np.rint(255 * best)
        yield mask, confidence


def segment_whole(
    probabilities: Probabilities, image: np.ndarray, window: Box
) -> tuple[np.ndarray, np.ndarray]:
    """The mask, and the probability of each pixel's class as uint8 of 0 to 255."""
    rows, columns = spans(image.shape[0], window[1]), spans(image.shape[1], window[0])
    pieces = (probabilities(image[y.seen, x.seen]) for y, x in product(rows, columns))
    masks, confidences = zip(*strips(pieces, rows, columns), strict=True)
    return np.concatenate(masks), np.concatenate(confidences)
