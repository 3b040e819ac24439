"""Frames at training size, cached losslessly on each machine as they are first read."""

import hashlib
import math
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from raysegda.data.arrays import cached_array
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fit_image, fit_mask
from raysegda.data.intake import Intake
from raysegda.storage.cache import read_entry, write_entry

VERSION = 2
LARGE_PIXELS = 2**22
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
    values = ZSTD.decompress(body, height * width * channels)
    rows = np.frombuffer(values, np.uint8).reshape(height, -1)
    # Ten times as fast as np.cumsum, which walks down one column at a time.
    for above, row in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        row += above
    return rows if channels == 1 else rows.reshape(height, width, channels)


class Frames:
    """A dataset's images and labels, scaled by `intake` and fitted into `box`."""

    def __init__(
        self, dataset: Dataset, box: Box | None, intake: Intake | None = None, mapped: bool = False
    ) -> None:
        """`mapped` keeps them unpacked, so that a crop costs only its own pixels."""
        self.dataset, self.box = dataset, box
        self.intake = intake = intake or Intake.of(dataset.manifest.bands)
        size = f"{box[0]}x{box[1]}" if box else "native"
        # Hashed, because a manifest's text must not choose a path.
        content: tuple[object, ...] = dataset.manifest.fingerprint, dataset.manifest.classes
        is_usual = intake.low is None and intake.order == (1, 2, 3) and not intake.to_scale
        content += () if is_usual else (intake.model_dump_json(),)
        key = hashlib.sha256(ascii(content).encode()).hexdigest()[:24]
        self._folder = f"frames-v{VERSION}/{key}-{size}"
        is_large = math.prod(box or intake.image_size or ()) > LARGE_PIXELS
        self._mapped = mapped or is_large or intake.low is not None

    def __len__(self) -> int:
        return len(self.dataset)

    def image(self, row: int) -> np.ndarray:
        def make() -> np.ndarray:
            image = self.intake.scaled(self.dataset.image(row))
            return fit_image(image, self._box_for(image))

        return self._cached(f"{row}.image", make)

    def label(self, row: int) -> np.ndarray:
        def make() -> np.ndarray:
            label = self.dataset.label(row)
            return fit_mask(label, self._box_for(label))

        return self._cached(f"{row}.label", make)

    def _box_for(self, pixels: np.ndarray) -> Box | None:
        return self.intake.frame_box((pixels.shape[1], pixels.shape[0]), self.box)

    def _cached(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """A damaged entry costs only time."""
        entry = f"{self._folder}/{name}"
        if self._mapped:
            return cached_array(f"{entry}.npy", make)
        with suppress(ValueError, struct.error):
            return unpack(read_entry(entry) or b"")
        frame = make()
        write_entry(entry, pack(frame))
        return frame
