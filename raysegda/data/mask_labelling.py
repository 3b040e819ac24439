"""From a folder's masks to each image's label."""

import filecmp
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from raysegda.data.class_search import as_black_and_white, own_class_list, starter_for_masks
from raysegda.data.classes import read_classes
from raysegda.data.images import name_clashes
from raysegda.data.masks import Encoding
from raysegda.data.pairing import Match, grouped
from raysegda.data.roles import VOC_FOLDERS
from raysegda.data.samples import Label, Labelling
from raysegda.data.sources import portable
from raysegda.data.tree import Entry, Tree, split_in
from raysegda.errors import InputError

COPIES = "Left out images without a mask that are copies of labelled ones elsewhere"


def label_by_masks(
    tree: Tree,
    kept: list[Match],
    photos: list[Entry],
    masks: list[Entry],
    given: Path | None,
    threshold: int | None,
) -> Labelling:
    found = Labelling()
    pairs = sorted(pair for match in kept for pair in match.pairs)
    found.sources = {mask for _, mask in pairs}
    encoding = _encoding(tree.root, sorted(found.sources), given, threshold, found)
    listed = _voc_splits(tree)
    for image, mask in pairs:
        found.labels[image] = Label(mask.file, encoding)
        found.split_of[image] = image.split or mask.split or listed.get(image.stem, "")
    found.problems += name_clashes((image.stem, mask) for image, mask in _repeated(pairs, 0))
    found.problems += name_clashes((mask.stem, image) for image, mask in _repeated(pairs, 1))
    for match in kept:
        if match.rule:
            found.remark(match.rule, split=found.split_of[match.pairs[0][0]])

    folders = {mask.path.parent for mask in found.sources}
    orphans = [m for m in masks if m not in found.sources and m.path.parent in folders]
    # A split, such as test, may come without labels, but not with masks that fail to pair.
    labelled = {image.split for image, _ in pairs}
    mask_counts, photo_counts = (Counter(e.split for e in entries) for entries in (masks, photos))
    expected = labelled | {s for s, count in mask_counts.items() if 2 * count > photo_counts[s]}
    match_of = {image: match for match in kept for image in match.candidates}
    # Pictures beside the folders of images, such as a README's, are no part of the dataset.
    if all("/" in image.shown for image in found.labels):
        photos = [image for image in photos if "/" in image.shown]
    namesakes = grouped(found.labels, lambda image: image.path.name)
    for image in (image for image in photos if image not in found.labels):
        if image.split and image.split not in expected:
            found.split_of[image] = image.split
        elif pairs[0][1].is_in(VOC_FOLDERS) and image in match_of:
            found.leave_out(image)
        elif image.split in labelled and _is_copy(image, namesakes.get(image.path.name, [])):
            found.remark(COPIES, image.path.name, image.split)
            found.mentioned.add(image)
        elif image in match_of or (image.split and image.split not in labelled):
            found.problems.append(
                f"{image} has no mask. Add one that is named as {pairs[0][1].shown} is after "
                f"{pairs[0][0].shown}, or remove the image, or choose the images with --images."
            )
    for mask in orphans:
        if found.problems:
            found.problems.append(f"{mask} has no image. Is it misnamed?")
        found.remark("Left out masks that have no image", mask.path.name, mask.split)
        found.mentioned.add(mask)
    return found


def _is_copy(image: Entry, others: list[Entry]) -> bool:
    with suppress(OSError):
        return any(filecmp.cmp(image.path, other.path, shallow=False) for other in others)
    return False


def _repeated(pairs: list[tuple[Entry, Entry]], side: int) -> list[tuple[Entry, Entry]]:
    counts = Counter(pair[side] for pair in pairs)
    return [pair for pair in pairs if counts[pair[side]] > 1]


def _encoding(
    root: Path, masks: list[Entry], given: Path | None, threshold: int | None, found: Labelling
) -> Encoding:
    if not (path := given or own_class_list(root, masks)):
        raise starter_for_masks(masks)
    classes = read_classes(path)
    found.classes = classes.names
    found.remark(f"Classes from {path}")
    if len(classes.names) < 2:
        raise InputError(f"{path} has 1 class. List 2 to 255, one per line, background included.")
    if classes.aliases:
        raise InputError(
            f"{path} has {next(iter(classes.aliases))!r} after an equals sign, but the labels are "
            "masks. Give numbers or colours there, as in `road = 7` or `road = #804080`."
        )
    if threshold is not None:
        ends = {classes.encoding.classes[level] for level in classes.encoding.levels}
        if len(classes.names) != 2 or len(ends) != 2:
            raise InputError(f"--threshold needs two classes with a value each. Check {path}.")
        if classes.is_bare:
            return replace(classes.encoding, classes={0: 0, 255: 1}, threshold=threshold)
        return replace(classes.encoding, threshold=threshold)
    if read_so := as_black_and_white(classes, masks):
        name = classes.names[1]
        found.remark(f"Read 255 as {name}, since no mask holds 1. `{name} = 1` makes 255 void.")
    return (read_so or classes).encoding


def _voc_splits(tree: Tree) -> dict[str, str]:
    """By stem, from ImageSets/Segmentation/train.txt and its like."""
    return {
        Path(portable(line.strip())).name: split
        for entry in tree.files
        if entry.folders[-2:] == ("ImageSets", "Segmentation")
        and (split := split_in(entry.stem)) not in ("", "trainval")
        for line in entry.file.read().decode("utf-8-sig", "replace").splitlines()
    }
