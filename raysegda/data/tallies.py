"""Pixel counts by image and class, from which two models are compared image by image."""

import numpy as np

RESAMPLES = 2000


def tally(matrix: np.ndarray) -> list[list[int]]:
    """Of one image's confusion matrix: by class, the overlap and the union."""
    overlap = matrix.diagonal()
    return [overlap.tolist(), (matrix.sum(0) + matrix.sum(1) - overlap).tolist()]


def pooled_iou(tallies: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """By class, in percent, with each image counted `repeats` times. NaN for 0 of 0 pixels."""
    overlap, union = repeats @ tallies[:, 0], repeats @ tallies[:, 1]
    return np.divide(100 * overlap, union, out=np.full(union.shape, np.nan), where=union > 0)


def paired_iou(
    before: np.ndarray, after: np.ndarray, repeats: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A class that only one model has counts as 0 for the other: dropping it is no gain."""
    first, second = pooled_iou(before, repeats), pooled_iou(after, repeats)
    neither = np.isnan(first) & np.isnan(second)
    return np.where(neither, first, np.nan_to_num(first)), np.where(
        neither, second, np.nan_to_num(second)
    )


def gain_interval(before: np.ndarray, after: np.ndarray) -> tuple[float, float] | None:
    """The 95% interval of the gain in mean IoU, by a paired bootstrap over the images."""
    count = len(before)
    if count < 2:
        return None
    repeats = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    first, second = paired_iou(before, after, repeats)
    low, high = np.percentile(np.ma.masked_invalid(second - first).mean(1).filled(0), [2.5, 97.5])
    return float(low), float(high)
