"""Where TCR puts a donor's objects."""

import cv2
import numpy as np

# Specks are left out: under 20 pixels, or under this share of a small frame.
MIN_PIXELS, MIN_SHARE = 20, 1 / 1000
ENLARGEMENT = (1.0, 2.5)
PLACEMENTS = 100

Layers = tuple[np.ndarray, np.ndarray]  # H×W×3 pixels and H×W labels


def scatter_objects(
    donor: Layers, wanted: int, companions: list[int], canvas: Layers, rng: np.random.Generator
) -> np.ndarray:
    """Copy the donor's objects of class `wanted`, with its companions, onto the canvas.

    Returns, for each pixel of the canvas, the flat index of the donor's that it shows, or 0.
    """
    origins = np.zeros(canvas[1].shape, np.int64)
    members = np.isin(donor[1], [wanted, *companions]).astype(np.uint8)
    _, objects, stats, _ = cv2.connectedComponentsWithStats(members, connectivity=8)
    large = np.flatnonzero(stats[:, cv2.CC_STAT_AREA] >= min(MIN_PIXELS, MIN_SHARE * members.size))
    leading = set(np.unique(objects[donor[1] == wanted]))
    limits = np.array(canvas[1].shape)
    boxes = np.zeros((0, 2, 2), int)  # first and last corner of each pasted leading object
    for number in sorted(large[large > 0], key=lambda number: number not in leading):
        left, top, width, height, _ = stats[number]
        size = (np.array([height, width]) * rng.uniform(*ENLARGEMENT)).astype(int)
        if (size > limits).any() or not (number in leading or len(boxes)):
            continue
        if number in leading:
            corner = _free_corner(size, limits, boxes, rng)
            boxes = np.concatenate([boxes, [[corner, corner + size - 1]]])
        else:
            host = boxes[rng.integers(len(boxes))]
            corner = np.minimum(rng.integers(host[0], host[1] + 1), limits - size)
        rows = top + np.arange(size[0]) * height // size[0]
        columns = left + np.arange(size[1]) * width // size[1]
        inside = objects[np.ix_(rows, columns)] == number
        copied = [layer[np.ix_(rows, columns)] for layer in donor]
        copied.append(rows[:, None] * objects.shape[1] + columns)
        for layer, onto in zip(copied, (*canvas, origins), strict=True):
            area = onto[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
            area[inside] = layer[inside]
    return origins


def _free_corner(
    size: np.ndarray, limits: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The first random place whose two opposite corners miss the earlier boxes, if there is one."""
    corners = rng.integers(limits - size + 1, size=(PLACEMENTS, 2))
    points = np.stack([corners, corners + size - 1], 1)[:, :, None]
    inside = np.all((boxes[:, 0] <= points) & (points <= boxes[:, 1]), axis=-1)
    hits = np.any(inside, axis=(1, 2))
    return corners[hits.argmin()]
