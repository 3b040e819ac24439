"""The `folder` layout: `images/` with optional `labels/`, or a bare folder of images."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from raysegda.data.classes import read_classes
from raysegda.data.images import find_images, name_clashes
from raysegda.data.samples import Label, Sample, Split
from raysegda.data.sources import SourceFile, portable
from raysegda.errors import InputError, refuse

MASK_FOLDERS = ("labels", "label", "masks", "mask", "annotations", "gt", "gtfine")
# From a separator and a letter to the end of the name: _mask, -seg, _gtFine_labelIds.
SUFFIX = re.compile(r"(?<=[^/])(?=([-_. ][^\W\d_][^/]*$))")
SUFFIXES_TRIED = 4

Named = list[tuple[str, Path]]


def read_folder(root: Path, classes_file: Path | None, unlabelled: bool = False) -> Split:
    """Pair each image with the mask of the same relative path and stem, common suffixes aside."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds images/.")
    if not classes_file and not unlabelled:
        classes_file = (
            next(
                (p for p in (root / "classes.txt", root.parent / "classes.txt") if p.exists()), None
            )
            if (root / "images").is_dir()
            else None
        )
    classes, encoding = read_classes(classes_file) if classes_file else ([], None)
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    images = _named(folders.get("images", root))
    if not images:
        raise InputError(f"{root} holds no images. Put PNG or JPEG files in {root / 'images'}.")
    _refuse_masks_among(images)
    heading = f"Cannot prepare {root}:"
    labels = next((folders[name] for name in MASK_FOLDERS if name in folders), None)
    if unlabelled or labels is None or "images" not in folders:
        refuse(heading, name_clashes(images))
        return Split("", [Sample(name, SourceFile.at(p), None) for name, p in images], classes)
    if encoding is None:
        raise InputError(f"{root} has labels. Add --classes FILE, with one class name per line.")
    if not (masks := _named(labels)):
        raise InputError(f"{labels} holds no masks. Add PNG masks, or remove the folder.")

    image_suffix, mask_suffix = _suffixes(images, masks)
    keyed_images, keyed_masks = _without(images, image_suffix), _without(masks, mask_suffix)
    image_of, mask_of = dict(keyed_images), dict(keyed_masks)
    problems = name_clashes(keyed_images) + name_clashes(keyed_masks)
    problems += [
        f"{path} has no mask. Add {labels.name}/{key}{mask_suffix}.png, or remove the image."
        for key, path in keyed_images
        if key not in mask_of
    ]
    problems += [
        f"{path} has no image. Give it its image's name, or remove it."
        for key, path in keyed_masks
        if key not in image_of
    ]
    samples = [
        Sample(name, SourceFile.at(path), Label(SourceFile.at(mask_of[key]), encoding))
        for (name, path), (key, _) in zip(images, keyed_images, strict=True)
        if key in mask_of
    ]
    pairing = f"Paired each image NAME{image_suffix} with the mask NAME{mask_suffix}"
    remarks: dict[str, list[str]] = {pairing: []} if image_suffix or mask_suffix else {}
    return Split("", samples, classes, remarks=remarks, problems=problems)


def _named(folder: Path) -> Named:
    return [
        (portable(path.relative_to(folder).with_suffix("").as_posix()), path)
        for path in find_images(folder)
    ]


def _refuse_masks_among(images: Named) -> None:
    names = {name for name, _ in images}
    for name, path in images:
        stem = re.sub(rf"[-_. ]({'|'.join(MASK_FOLDERS)})$", "", name, flags=re.I)
        in_mask_folder = any(part in MASK_FOLDERS for part in name.lower().split("/")[:-1])
        if in_mask_folder or (stem != name and stem in names):
            raise InputError(
                f"{path} looks like a mask, but would be taken for an image. Give a folder that "
                "directly holds images/ and labels/, with the masks in labels/."
            )


def _suffixes(images: Named, masks: Named) -> tuple[str, str]:
    """The endings of the images' and of the masks' names without which the most pair up."""

    def common(named: Named) -> Iterable[tuple[str, int]]:
        endings = Counter(ending for name, _ in named for ending in SUFFIX.findall(name))
        return endings.most_common(SUFFIXES_TRIED)

    def pairs(suffixes: tuple[str, str]) -> int:
        keys = dict(_without(images, suffixes[0])), dict(_without(masks, suffixes[1]))
        return len(keys[0].keys() & keys[1].keys())

    of_images = ["", *(ending for ending, count in common(images) if count == len(images))]
    of_masks = ["", *(ending for ending, count in common(masks) if 2 * count > len(masks))]
    return max(product(sorted(of_images, key=len), sorted(of_masks, key=len)), key=pairs)


def _without(named: Named, suffix: str) -> Named:
    return [(name.removesuffix(suffix), path) for name, path in named]
