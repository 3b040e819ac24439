"""Telling masks from photos by what they look like."""

import re
from collections import defaultdict
from enum import Enum

import numpy as np

from raysegda.data.images import has_deep_colour, is_lossy
from raysegda.data.masks import colour_value, greys_of
from raysegda.data.rasters.masks import preview
from raysegda.data.tree import Entry
from raysegda.errors import InputError

ROWS = 128  # of each picture
SAMPLED = 6  # of each folder's files of one type
FEW_VALUES, FLAT_SHARE, BLACK_OR_WHITE_SHARE = 8, 0.8, 0.8


class Look(Enum):
    PHOTO = "photo"
    MASK = "mask"
    # A mask that is empty or has soft edges, or else a blank frame or a scanned page.
    EITHER = "either"
    # Flat colours and no black: a mask, unless it has a mask of its own, as a rendering may.
    FLAT = "flat"


def looks(pictures: list[Entry]) -> dict[Entry, Look]:
    """A few pictures speak for all of their folder and type, unless they disagree."""
    groups = defaultdict(list)
    for entry in pictures:
        groups[re.sub(r"\d", "", "/".join(entry.folders)), entry.path.suffix].append(entry)
    found: dict[Entry, Look] = {}
    for group in groups.values():
        # Masks are the smallest files, if they compress, and else every second name.
        by_size = sorted(group, key=lambda entry: entry.file.size)
        sample = {*group[:3], *by_size[:: max(1, len(group) // SAMPLED)], by_size[-1]}
        seen = {entry: look(entry) for entry in sample}
        if len(set(seen.values())) == 1:
            found |= dict.fromkeys(group, seen[group[0]])
        else:
            found |= {entry: seen.get(entry) or look(entry) for entry in group}
    return found


def look(entry: Entry) -> Look:
    try:
        image, data = preview(entry.file)
    except InputError:
        return Look.PHOTO  # It is refused, with its cause, when it is stored.
    if has_deep_colour(image, data):
        return Look.PHOTO
    step = max(1, image.height // ROWS)
    if not is_lossy(image, data):
        if len(image.getbands()) > 1:
            values = colour_value(*np.asarray(image.convert("RGB"))[::step].astype(np.int32).T).T
        else:
            values = np.asarray(image)[::step]
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) == 1:
            return Look.EITHER
        # The commonest value is left out, as it may be the black around a scan.
        inside = values[:, 1:] != distinct[counts.argmax()]
        flat = (values[:, 1:] == values[:, :-1])[inside].sum() > FLAT_SHARE * inside.sum()
        if len(distinct) <= FEW_VALUES or (len(distinct) <= 256 and flat):
            is_colour = len(image.getbands()) > 1 and (distinct % 0x010101).any()
            return Look.FLAT if is_colour and distinct[0] else Look.MASK
    greys = None if image.mode[0] in "IF" else greys_of(image)
    if greys is not None and ((greys < 16) | (greys > 239))[::step].mean() > BLACK_OR_WHITE_SHARE:
        return Look.EITHER
    return Look.PHOTO
