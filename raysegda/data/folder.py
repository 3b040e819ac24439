"""The `folder` kind: a user's images in any layout, with masks or a labelling tool's export."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from raysegda.data.annotations.formats import read_export
from raysegda.data.annotations.labelling import label_by_shapes
from raysegda.data.annotations.shapes import Export
from raysegda.data.class_search import LIST_NAME
from raysegda.data.classes import read_classes
from raysegda.data.images import MAX_TILE, MIN_TILE, is_picture, name_clashes
from raysegda.data.mask_labelling import label_by_masks
from raysegda.data.pairing import Match, grouped, matches, unambiguous
from raysegda.data.roles import is_named_as_mask, photos_and_masks, photos_only
from raysegda.data.samples import Labelling, Remarks, Sample, Split
from raysegda.data.sources import portable
from raysegda.data.tree import Entry, Tree, common_folder
from raysegda.errors import InputError, refuse

OTHER_SPLIT = "other"
VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp")
# Files that may be labels, and are named if they are not used.
LABEL_SUFFIXES = (*VECTOR_SUFFIXES, ".json", ".xml", ".npy", ".npz", ".mat", ".nii", ".gz", ".zip")
SHOWN = 10

Where = str | Path | None


@dataclass(frozen=True)
class Choices:
    """The options of `prepare folder`."""

    classes: Path | None = None
    images: Where = None
    labels: Where = None
    valid: Where = None
    threshold: int | None = None
    unlabelled: bool = False
    nodata: float | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        if self.unlabelled and (self.labels or self.valid or self.threshold is not None):
            raise InputError("--unlabelled goes with none of --labels, --valid and --threshold.")
        if self.threshold is not None and not 1 <= self.threshold <= 255:
            raise InputError(f"--threshold is {self.threshold}. Give a grey level from 1 to 255.")
        if self.tile and not MIN_TILE <= self.tile <= MAX_TILE:
            raise InputError(
                f"--tile is {self.tile}. Give {MIN_TILE} to {MAX_TILE:,} pixels, or 0."
            )
        if self.nodata is not None and not math.isfinite(self.nodata):
            raise InputError(
                f"--nodata is {self.nodata}, which always means no data. Leave it out."
            )


def read_folder(root: Path, choices: Choices) -> list[Split]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder of images, unpacked.")
    has_own_folder = choices.unlabelled and not choices.images and (root / "images").is_dir()
    tree = Tree(root, root / "images" if has_own_folder else root)
    images = _pictures(tree, "--images", choices.images)
    valid = _pictures(tree, "--valid", choices.valid) or []
    if choices.unlabelled:
        found = _unlabelled(tree, photos_only(tree.pictures, images))
        found.classes = read_classes(choices.classes).names if choices.classes else []
    else:
        found = _labelling(tree, choices, images, set(valid))
    return _splits(tree, found, _valid_masks(found, valid) if valid else {}, choices)


def _pictures(tree: Tree, option: str, where: Where) -> list[Entry] | None:
    if not where:
        return None
    if not (pictures := [entry for entry in tree.select(option, where) if is_picture(entry.path)]):
        raise InputError(f"{option} {where} matches no pictures in {tree.root}. Check it.")
    return pictures


def _labelling(
    tree: Tree, choices: Choices, images: list[Entry] | None, valid: set[Entry]
) -> Labelling:
    chosen = tree.select("--labels", choices.labels) if choices.labels else None
    labels = chosen and [e for e in chosen if is_picture(e.path) and e not in valid]
    images = images and [entry for entry in images if entry not in valid]
    pictures = [entry for entry in tree.pictures if entry not in valid]
    stems = {entry.stem for entry in images or pictures}
    exports = [e for entry in chosen or tree.files if (e := read_export(entry, stems))]
    outlines = _with_outlines(exports)
    # A folder of annotation files often holds their images too.
    photos, masks = photos_and_masks(pictures, images, [] if chosen and outlines else labels)
    found = matches(photos, masks)
    if not found and images and labels and len(photos) == len(masks) == 1:
        found = [Match([(photos[0], masks[0])], "", ("", ""), photos)]
    if outlines:
        _refuse_rivals(outlines, found)
        if choices.threshold is not None:
            raise InputError(f"--threshold is for masks, and these are {outlines[0].tool} shapes.")
        named = images or [entry for entry in pictures if not is_named_as_mask(entry)]
        return label_by_shapes(tree.root, outlines, named, photos, choices.classes)
    if found:
        kept = unambiguous(found, "--labels")
        return label_by_masks(tree, kept, photos, masks, choices.classes, choices.threshold)
    unlabelled = _unlabelled(tree, photos)
    asked = choices.classes or choices.labels or choices.valid or choices.threshold
    has_boxes = any(page.shapes for export in exports for page in export.pages)
    has_masks = 2 * len(masks) > len(photos)
    if asked or has_boxes or has_masks or any(map(is_named_as_mask, tree.files)):
        raise _no_labels(tree, photos, masks, exports if has_boxes else [], chosen)
    for entry in tree.files:
        if entry.path.suffix.lower() in (".json", ".xml") and not entry.file.size:
            raise InputError(
                f"Found no labels in {tree.root}, and {entry.shown} is empty. Export it again or, "
                "for the images alone, add --unlabelled."
            )
    return unlabelled


def _with_outlines(exports: list[Export]) -> list[Export]:
    """Those of the tools that drew more than boxes."""
    tools = {e.tool for e in exports if any(s.name for page in e.pages for s in page.shapes)}
    return [export for export in exports if export.tool in tools and export.pages]


def _refuse_rivals(exports: list[Export], found: list[Match]) -> None:
    tools = {export.pages[0].source: export.tool for export in exports}
    files = grouped(tools, tools.__getitem__)
    options = [
        f"'{own[0].shown}'" if len(own) == 1 else f"'{common_folder(own)}**/*{own[0].path.suffix}'"
        for own in files.values()
    ]
    # JPEG masks beside outlines are pictures of them.
    options += [
        match.where(masks=True)
        for match in found
        if match.pairs[0][1].path.suffix.lower() not in (".jpg", ".jpeg")
    ]
    if len(options) > 1:
        heading = "There are several sets of labels. Choose one:"
        refuse(heading, [f"--labels {option}" for option in options])


def _unlabelled(tree: Tree, photos: list[Entry]) -> Labelling:
    if not photos and tree.pictures:
        raise InputError(
            f"Every picture in {tree.root}, such as {tree.pictures[0].shown}, looks like a mask. "
            "Give the folder that also holds the photos or, if these are they, put them in images/ "
            "or add `--images .`."
        )
    if not photos:
        kinds = sorted({entry.path.suffix for entry in tree.files} - {""})[:SHOWN]
        only = f", only {', '.join(kinds)} files" if kinds else ""
        raise InputError(
            f"{tree.root} holds no images{only}. Give a folder with PNG or JPEG files."
        )
    return Labelling(split_of={photo: photo.split for photo in photos})


def _no_labels(
    tree: Tree,
    photos: list[Entry],
    masks: list[Entry],
    boxes: list[Export],
    chosen: list[Entry] | None,
) -> InputError:
    if boxes:
        cause = f"The {boxes[0].tool} files hold only boxes, which give no pixel its class."
    elif masks:
        cause = (
            f"The names of masks such as {masks[0].shown} do not pair with those of images such "
            f"as {photos[0].shown}. Give each mask its image's name."
        )
    elif vectors := [e for e in chosen or tree.files if e.path.suffix.lower() in VECTOR_SUFFIXES]:
        cause = (
            f"Outlines in map coordinates, such as {vectors[0].shown}, are not read. Draw them as "
            "a mask with `rio rasterize --like IMAGE` or gdal_rasterize."
        )
    elif chosen:
        cause = f"{chosen[0].shown} is no mask, and no COCO, CVAT, LabelMe or YOLO file."
    else:
        others = tree.passed_over(set(photos), tree.files)[:SHOWN]
        cause = "It has no masks, and no COCO, CVAT, LabelMe or YOLO files."
        cause += f" Beside the images are {', '.join(others)}." if others else ""
    return InputError(
        f"Found no labels in {tree.root}. {cause} Name the labels with --labels or, for the "
        "images alone, add --unlabelled."
    )


def _valid_masks(found: Labelling, valid: list[Entry]) -> dict[Entry, Entry]:
    kept = unambiguous(matches(sorted(found.labels), valid), "--valid")
    pairs = [pair for match in kept for pair in match.pairs]
    found.problems += name_clashes((image.shown, mask) for image, mask in pairs)
    valid_of = dict(pairs)
    found.problems += [
        f"{image} has no mask in --valid. Add one, named as the image is."
        for image in found.labels
        if image not in valid_of
    ]
    return valid_of


def _splits(
    tree: Tree, found: Labelling, valid_of: dict[Entry, Entry], choices: Choices
) -> list[Split]:
    groups = grouped(sorted(found.split_of), found.split_of.__getitem__)
    used = {*found.split_of, *found.sources, *valid_of.values()}
    beside = {(source.path.parent, source.path.suffix) for source in found.sources}
    others = [
        entry
        for entry in tree.files
        if is_picture(entry.path)
        or entry.path.suffix.lower() in LABEL_SUFFIXES
        or (
            (entry.path.parent, entry.path.suffix) in beside
            and not LIST_NAME.fullmatch(entry.path.name)
        )
    ]
    passed = tree.passed_over(used, (entry for entry in others if entry not in found.mentioned))
    splits: list[Split] = []
    for split, images in sorted(groups.items()):
        folder = common_folder(images)
        names = [
            image.shown.removeprefix(folder).removesuffix(image.path.suffix) for image in images
        ]
        samples = [
            Sample(
                name,
                e.file,
                found.labels.get(e),
                valid=valid_of[e].file if e in valid_of else None,
                nodata=choices.nodata,
                tile=choices.tile,
            )
            for name, e in zip(names, images, strict=True)
        ]
        labels = [s.label.file.path for s in samples if s.label and s.label.file != s.image]
        remarks = (
            _origin("Images from", tree.root, [image.path for image in images])
            | _origin("Labels from", tree.root, labels)
            | _origin(
                "Void outside the masks in",
                tree.root,
                [valid_of[e].path for e in images if e in valid_of],
            )
        )
        for own in ("", split) if len(groups) > 1 else found.remarks:
            remarks |= found.remarks.get(own, {})
        remarks |= {"Passed over": passed} if passed else {}
        problems = name_clashes(zip(names, images, strict=True))
        problems += [] if splits else [p for p in found.problems if p not in problems]
        name = (split or OTHER_SPLIT) if len(groups) > 1 else ""
        splits.append(Split(name, samples, found.classes, remarks=remarks, problems=problems))
    return splits


def _origin(text: str, root: Path, paths: list[Path]) -> Remarks:
    """Names the one file, or the folder of several with the subfolders that hold them."""
    if not paths:
        return {}
    common = Path(os.path.commonpath(paths))
    below = {path.parent for path in paths} - {common, common.parent}
    shown = portable(os.path.relpath(common, root)) + "/" * common.is_dir()
    return {f"{text} {shown}": sorted(portable(f"{f.relative_to(common)}/") for f in below)}
