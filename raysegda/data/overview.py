"""What a prepared dataset holds, and what in it deserves a second look."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from raysegda.data.bands import Bands
from raysegda.data.dataset import Dataset
from raysegda.data.samples import DREW

NAMES_SHOWN, SIZES_SHOWN = 6, 3


@dataclass(frozen=True)
class Overview:
    shares: dict[str, float]  # of the labelled pixels, by class
    lines: list[str]


def _band_lines(bands: Bands) -> list[str]:
    if bands.low is None or bands.high is None:
        return []
    names = [f"{k} ({name})" if name else k for k, name in enumerate(bands.names, 1)]
    ends = zip(names, bands.low, bands.high, strict=True)
    ranges = [f"  band {name}: {low:.6g} to {high:.6g}" for name, low, high in ends]
    return [f"Images: {bands}, whose usual ranges set the scaling:", *ranges]


def overview(dataset: Dataset) -> Overview:
    manifest = dataset.manifest
    widths, heights = (dataset.index[side].to_numpy() for side in ("width", "height"))
    sizes = Counter(zip(widths.tolist(), heights.tolist(), strict=True))
    common = [f"{w}×{h} ({count:,})" for (w, h), count in sizes.most_common(SIZES_SHOWN)]
    others = f" and {len(sizes) - SIZES_SHOWN} more" if len(sizes) > SIZES_SHOWN else ""
    megabytes = sum(shard.bytes for shard in manifest.shards) / 1e6
    kind = "labelled" if dataset.labelled else "unlabelled"
    unit = ("tile" if manifest.tiled else "image") + "s" * (len(dataset) != 1)
    lines = [
        f"{len(dataset):,} {kind} {unit}, {megabytes:,.1f} MB, in {dataset.location}",
        f"Sizes: {', '.join(common)}{others}",
    ]
    lines += _band_lines(manifest.bands)
    if manifest.conditions:
        counts = (f"{name} ({count:,})" for name, count in manifest.conditions.items())
        lines.append(f"Conditions, each also a dataset in its own folder: {', '.join(counts)}")
    if manifest.official_count not in (None, len(dataset)):
        lines.append(f"The whole of {manifest.split} has {manifest.official_count:,} images.")
    for text, names in manifest.remarks.items():
        rest = len(names) - NAMES_SHOWN
        more = f" and {rest:,} more, listed in manifest.json" if rest > 0 else ""
        lines.append(f"{text}: {', '.join(names[:NAMES_SHOWN])}{more}" if names else text)
    if manifest.class_pixels is None:
        return Overview({}, lines)

    labelled = sum(manifest.class_pixels)
    void = 1 - labelled / np.dot(widths.astype(np.int64), heights)
    lines.append(f"Void: {void:.2%} of all pixels")
    pixels = dict(zip(manifest.classes, manifest.class_pixels, strict=True))
    if absent := [name for name, count in pixels.items() if not count]:
        lines.append(f"Never occur: {', '.join(absent)}")
        is_drawn = any(text.startswith(DREW) for text in manifest.remarks)
        if void and manifest.split is None and not is_drawn:
            lines.append(
                f"Hint: void may have swallowed a class. If the masks' 255 means {absent[-1]}, "
                f"write `{absent[-1]} = 255` in the classes file, remove OUT and prepare again."
            )
    return Overview({name: count / labelled for name, count in pixels.items() if count}, lines)
