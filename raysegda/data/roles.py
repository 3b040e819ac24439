"""Sorting a folder's pictures into photos and masks."""

import re

from raysegda.data.appearance import Look, looks
from raysegda.data.pairing import grouped, matches
from raysegda.data.tree import Entry

# Names save looking, and make a broken mask an error. Masks under other names are found as well.
PHOTO_FOLDERS = ("images", "jpegimages")
MASK_FOLDERS = ("labels", "label", "masks", "mask", "annotations", "gt", "gtfine")
VOC_FOLDERS = ("segmentationclass", "segmentationclasspng")
MASK_ENDING = re.compile(rf"[-_. ]({'|'.join(MASK_FOLDERS)})$", re.I)


def is_named_as_mask(entry: Entry) -> bool:
    return entry.is_in(MASK_FOLDERS + VOC_FOLDERS)


def photos_and_masks(
    pictures: list[Entry], images: list[Entry] | None, labels: list[Entry] | None
) -> tuple[list[Entry], list[Entry]]:
    """`images` and `labels` are what the user chose."""
    voc = [entry for entry in pictures if entry.is_in(VOC_FOLDERS)]
    masks = set(voc or filter(is_named_as_mask, pictures)) - set(images or [])
    masks = masks if labels is None else set(labels)
    rest = [entry for entry in pictures if entry not in masks and not is_named_as_mask(entry)]
    pool, trusted = ([e for e in images if e not in masks], True) if images else _pool(rest)
    if labels and not pool:
        return _by_look(images or labels, trusted=False)
    if labels is None and not voc:
        outside = looks(sorted(set(rest) - set(pool)))
        masks |= {entry for entry, look in outside.items() if look != Look.PHOTO}
    if trusted and masks:
        return pool, sorted(masks)
    photos, beside = _by_look(pool, trusted or bool(masks))
    return photos, sorted(masks.union(beside if labels is None and not voc else []))


def photos_only(pictures: list[Entry], images: list[Entry] | None) -> list[Entry]:
    """Without opening any file that its folder or its name shows to be a mask."""
    pool, trusted = images, True
    if pool is None:
        pool, trusted = _pool([entry for entry in pictures if not is_named_as_mask(entry)])
    stems = {entry.stem for entry in pool}
    pool = [e for e in pool if (s := MASK_ENDING.sub("", e.stem)) == e.stem or s not in stems]
    return _by_look(pool, trusted)[0]


def _pool(pictures: list[Entry]) -> tuple[list[Entry], bool]:
    """Where the photos are, and whether a folder's name says so."""
    if top := [e for e in pictures if e.shown.lower().partition("/")[0] in PHOTO_FOLDERS]:
        return top, True
    splits = grouped(pictures, lambda entry: entry.split).values()
    named = [[entry for entry in split if entry.is_in(PHOTO_FOLDERS)] for split in splits]
    pool = [entry for own, split in zip(named, splits, strict=True) for entry in own or split]
    return sorted(pool), bool(pool) and all(named)


def _by_look(pictures: list[Entry], trusted: bool) -> tuple[list[Entry], list[Entry]]:
    """`trusted` pictures are photos even if all of them are as flat as masks."""
    found = looks(pictures)
    photos, masks, either, flat = ([e for e in pictures if found[e] == look] for look in Look)
    if not photos and flat and matches(flat, masks):
        photos, flat = flat, []
    masks = sorted(masks + flat)
    if not photos:
        if trusted and not (either and masks):
            return pictures, []
        # The doubtful ones are the photos, unless they are blank masks among the others.
        has_photos = not masks or trusted or bool(matches(either, masks))
        return (either, masks) if has_photos else ([], pictures)
    paired = {mask for match in matches(photos, either) for _, mask in match.pairs}
    return sorted({*photos, *either} - paired), sorted({*masks, *paired})
