"""Finding the images that two datasets share, whatever their names and file formats."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from raysegda.data.dataset import Dataset
from raysegda.storage.cache import read_entry, write_entry

VERSION = 1
THUMBNAIL = 12
# In grey levels. Thumbnails only choose the pairs that are then compared in full.
THUMBNAIL_TOLERANCE = 4
# A copy differs from its original by noise, which blurring removes. Movement remains.
BLUR, BLURRED_TOLERANCE = 3, 8
# Plain images are all alike when blurred, so a copy must also repeat the fine detail.
DETAIL_CORRELATION = 0.9


def shared_images(a: Dataset, b: Dataset) -> list[str]:
    """The names in `a` of the images that are also in `b`.

    Those are images with the same pixels, and copies that were resized or saved as JPEG.
    Neighbouring frames of a video are not, unless nothing in them moved.
    """
    names = a.index["name"].to_pylist()
    if a.manifest.fingerprint == b.manifest.fingerprint:
        return names
    rows = _memoised([a.manifest.fingerprint, b.manifest.fingerprint], lambda: _shared_rows(a, b))
    return [names[row] for row in rows]


def _memoised(key: list[Any], compute: Callable[[], Any]) -> Any:
    name = f"overlap-v{VERSION}/{hashlib.sha256(json.dumps(key).encode()).hexdigest()}"
    with suppress(ValueError):
        return json.loads(read_entry(name) or b"")
    write_entry(name, json.dumps(result := compute()).encode())
    return result


def _shared_rows(a: Dataset, b: Dataset) -> list[int]:
    rows_a, rows_b = _similar_in_shape(a, b), _similar_in_shape(b, a)
    if not rows_a or not rows_b:
        return []
    digests_b, thumbnails_b = _signatures(b, rows_b)
    known, shared = set(digests_b), []
    for row, digest, thumbnail in zip(rows_a, *_signatures(a, rows_a), strict=True):
        distances = np.abs(thumbnails_b - thumbnail).mean(axis=1)
        nearest = [k for k in distances.argsort()[:3] if distances[k] <= THUMBNAIL_TOLERANCE]
        if digest in known or any(is_copy(a.picture(row), b.picture(rows_b[k])) for k in nearest):
            shared.append(row)
    return shared


def _similar_in_shape(dataset: Dataset, other: Dataset) -> list[int]:
    """Rows whose proportions occur in `other`. Most pairs of datasets need no decoding at all."""
    own, others = (
        np.log(d.index["width"].to_numpy() / d.index["height"].to_numpy()) for d in (dataset, other)
    )
    others = np.unique(others)
    return [row for row, shape in enumerate(own) if np.abs(others - shape).min() < 0.02]


def _signatures(dataset: Dataset, rows: list[int]) -> tuple[list[str], np.ndarray]:
    """Each row's digest of its pixels, and its thumbnail."""

    def signature(row: int) -> tuple[str, str]:
        image = dataset.picture(row)
        digest = hashlib.sha256(image.data).hexdigest()[:32] + str(image.shape)
        return digest, _resized(image, (THUMBNAIL, THUMBNAIL)).tobytes().hex()

    def compute() -> list[tuple[str, str]]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(signature, rows))

    digests, thumbnails = zip(
        *_memoised([dataset.manifest.fingerprint, rows], compute), strict=True
    )
    pixels = np.frombuffer(bytes.fromhex("".join(thumbnails)), np.uint8)
    return list(digests), pixels.reshape(len(rows), -1).astype(np.int16)


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    size = min(first.shape[1::-1], second.shape[1::-1])
    greys = [
        _resized(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size).astype(np.float32)
        for image in (first, second)
    ]
    blurred = [cv2.GaussianBlur(grey, (0, 0), BLUR) for grey in greys]
    if np.abs(blurred[0] - blurred[1]).max() > BLURRED_TOLERANCE:
        return False
    x, y = (
        (cv2.GaussianBlur(grey, (0, 0), 1) - smooth).ravel()
        for grey, smooth in zip(greys, blurred, strict=True)
    )
    return bool(x @ y > DETAIL_CORRELATION * np.linalg.norm(x) * np.linalg.norm(y))
