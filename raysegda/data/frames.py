"""Frames at training size, cached losslessly on each machine as they are first read."""

import hashlib
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fit_image, fit_mask
from raysegda.storage.cache import read_entry, write_entry

VERSION = 2
HEADER = struct.Struct("<4I")  # height, width, channels, checksum of the rest
ZSTD = pa.Codec("zstd", 1)


def pack(frame: np.ndarray) -> bytes:
    """Each row as its difference to the one above, under zstd: as small as PNG, and far quicker."""
    differences = frame.copy()
    differences[1:] -= frame[:-1]
    body = ZSTD.compress(differences.ravel(), asbytes=True)
    return HEADER.pack(*np.atleast_3d(frame).shape, zlib.crc32(body)) + body


def unpack(data: bytes) -> np.ndarray:
    height, width, channels, checksum = HEADER.unpack_from(data)
    body = memoryview(data)[HEADER.size :]
    if zlib.crc32(body) != checksum:
        raise ValueError("The frame is damaged.")
    rows = np.frombuffer(ZSTD.decompress(body, height * width * channels), np.uint8)
    rows = rows.reshape(height, -1)
    # Ten times as fast as np.cumsum, which walks down one column at a time.
    for above, row in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        row += above
    return rows if channels == 1 else rows.reshape(height, width, channels)


class Frames:
    """A dataset's images and labels, fitted into `box`."""

    def __init__(self, dataset: Dataset, box: Box | None) -> None:
        self.dataset, self.box = dataset, box
        size = f"{box[0]}x{box[1]}" if box else "native"
        # Hashed, because a manifest's text must not choose a path.
        content = dataset.manifest.fingerprint, dataset.manifest.classes
        key = hashlib.sha256(ascii(content).encode()).hexdigest()[:24]
        self._folder = f"frames-v{VERSION}/{key}-{size}"

    def __len__(self) -> int:
        return len(self.dataset)

    def image(self, row: int) -> np.ndarray:
        return self._cached(f"{row}.image", lambda: fit_image(self.dataset.image(row), self.box))

    def label(self, row: int) -> np.ndarray:
        return self._cached(f"{row}.label", lambda: fit_mask(self.dataset.label(row), self.box))

    def _cached(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """A damaged entry costs only time."""
        entry = f"{self._folder}/{name}"
        with suppress(ValueError, struct.error):
            return unpack(read_entry(entry) or b"")
        frame = make()
        write_entry(entry, pack(frame))
        return frame
