"""The `folder` layout: `images/` with optional `labels/`, or a bare folder of images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raysegda.data.images import VOID, find_images, name_clashes, open_upright, read_bytes
from raysegda.errors import InputError, refuse

MASK_FOLDERS = {"labels", "label", "masks", "mask", "annotations", "gt", "gtfine"}


@dataclass(frozen=True)
class Sample:
    name: str
    image: Path
    label: Path | None


def list_samples(root: Path) -> list[Sample]:
    """Pair each image with the mask of the same relative path and stem."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds images/.")
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    images = _named(folders.get("images", root))
    for name, path in images:
        if MASK_FOLDERS.intersection(name.lower().split("/")[:-1]):
            raise InputError(
                f"{path} looks like a mask, but would be taken for an image. Give the folder that "
                "directly holds images/ and labels/, or rename its folder."
            )
    if not images:
        raise InputError(f"{root} holds no images. Put PNG or JPEG files in {root / 'images'}.")
    labelled = "labels" in folders
    labels = _named(folders["labels"]) if labelled else []
    problems = name_clashes(images) + name_clashes(labels)
    image_of, label_of = dict(images), dict(labels)
    if labels:
        problems += [
            f"{path} has no mask. Add labels/{name}.png, or remove the image."
            for name, path in images
            if name not in label_of
        ]
        problems += [
            f"{path} has no image. Give it its image's name, or remove it."
            for name, path in labels
            if name not in image_of
        ]
    elif labelled:
        problems.append(f"{folders['labels']} holds no masks. Add PNG masks, or remove the folder.")
    refuse(f"Cannot prepare {root}:", problems)
    return [Sample(name, path, label_of.get(name)) for name, path in images]


def _named(folder: Path) -> list[tuple[str, Path]]:
    return [(p.relative_to(folder).with_suffix("").as_posix(), p) for p in find_images(folder)]


def read_mask(path: Path, class_count: int) -> np.ndarray:
    """H×W uint8 class indices. In a palette PNG the index is the class."""
    image = open_upright(read_bytes(path), path)
    if image.format in ("JPEG", "MPO"):
        raise InputError(f"{path} is a JPEG, which blurs class values. Export the mask as PNG.")
    # Pillow keeps only the high byte of 16-bit colour, which reads as class 0 everywhere.
    if image.format == "PNG" and image.mode != "I;16" and read_bytes(path)[24] == 16:
        raise InputError(f"{path} is a 16-bit colour PNG. Save the class indices in one channel.")
    mask = np.asarray(image)
    if mask.ndim == 3:
        colour = mask[..., :-1] if image.mode.endswith("A") else mask
        if (colour != colour[..., :1]).any():
            raise InputError(f"{path} is a colour mask. Save the class indices in one channel.")
        mask = mask[..., 0]
    stray = ~np.isin(mask, [*range(class_count), VOID])
    if stray.any():
        values = ", ".join(map(str, np.unique(mask[stray])[:10]))
        raise InputError(
            f"{path} holds the value {values}, but the classes are 0 to {class_count - 1} and "
            f"void is {VOID}. Fix the mask, or add the class to the classes file."
        )
    return mask.astype(np.uint8)
