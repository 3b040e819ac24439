"""The classes of a folder that comes without --classes: its own list, or a file to start from."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from raysegda.data.classes import ClassList, read_classes
from raysegda.data.images import VOID, is_lossy
from raysegda.data.masks import MIDDLE_GREY, SPECK_SHARE, WHITE, colours_of
from raysegda.data.rasters.masks import preview
from raysegda.data.tree import Entry
from raysegda.errors import InputError, refuse

LIST_NAME = re.compile(
    r"_?(classes|class_names|class_dict|labels|label_names|label_colou?rs|labelmap)"
    r"\.(txt|csv|names)|obj\.names",
    re.I,
)
SURVEYED = 1000


def own_class_list(root: Path, labels: Iterable[Entry]) -> Path | None:
    """The list nearest to the labels, from their folder up to the one that holds `root`."""
    lists: dict[Path, list[Path]] = {}
    found = set()
    for start in {entry.path.parent for entry in labels}:
        for folder in (start, *start.parents):
            if folder not in lists:
                lists[folder] = _lists_in(folder, root)
            if lists[folder] or not folder.is_relative_to(root):
                found.update(lists[folder])
                break
    paths = sorted(found)
    if any(read_classes(path) != read_classes(paths[0]) for path in paths[1:]):
        refuse("These class lists differ. Choose one:", [f"--classes '{path}'" for path in paths])
    return paths[0] if paths else None


def _lists_in(folder: Path, root: Path) -> list[Path]:
    def is_yolo_list(path: Path) -> bool:
        is_own = folder.is_relative_to(root) or path.stem == root.name
        is_yaml = is_own and path.suffix in (".yaml", ".yml")
        return is_yaml and bool(re.search(rb"^\W{0,3}names\W?:", path.read_bytes(), re.M))

    with suppress(OSError):
        return [p for p in folder.iterdir() if LIST_NAME.fullmatch(p.name) or is_yolo_list(p)]
    return []


def _stored_values(entry: Entry) -> tuple[dict[int, float], bool]:
    """Each value's share of a mask, and whether they are colours."""
    try:
        image, data = preview(entry.file)
    except InputError:
        return {}, False  # It is refused, with its cause, when it is stored.
    values, is_colour = np.asarray(image), False
    if is_lossy(image, data):
        values = WHITE * (np.asarray(image.convert("L")) >= MIDDLE_GREY)
    elif values.ndim == 3:
        values = colours_of(image)
        is_colour = bool((values != (values & 255) * 0x010101).any())
        values = values if is_colour else values & 255
    flat = values.ravel()
    ends = np.flatnonzero(np.append(flat[1:] != flat[:-1], True))
    distinct, which = np.unique(flat[ends].astype(np.int64), return_inverse=True)
    shares = np.bincount(which, np.diff(ends, prepend=-1)) / flat.size
    return dict(zip(distinct.tolist(), shares.tolist(), strict=True)), is_colour


def as_black_and_white(classes: ClassList, masks: Iterable[Entry]) -> ClassList | None:
    """Two bare names stand for 0 and 255, if white occurs and no mask numbers the second class."""
    if not classes.is_bare or len(classes.names) != 2:
        return None
    has_white = False
    for shares, is_colour in map(_stored_values, masks):
        if is_colour or (1 in shares and max(shares.keys() - {WHITE}) < 64):
            return None
        has_white |= WHITE in shares
    encoding = replace(classes.encoding, classes={0: 0, WHITE: 1})
    return replace(classes, encoding=encoding) if has_white else None


def starter_for_masks(masks: list[Entry]) -> InputError:
    surveyed = [_stored_values(entry) for entry in masks[:: -(-len(masks) // SURVEYED)]]
    by_colour = any(is_colour for _, is_colour in surveyed)
    totals: Counter[int] = Counter()
    seen: Counter[int] = Counter()
    for shares, is_colour in surveyed:
        scale = 0x010101 if by_colour and not is_colour else 1
        totals.update({value * scale: share / len(surveyed) for value, share in shares.items()})
        seen.update(value * scale for value in shares)
    values = sorted(value for value, _ in totals.most_common(VOID))
    text = {value: f"#{value:06x}" if by_colour else str(value) for value in values}
    found = ", ".join(f"{text[value]} ({totals[value]:.2%})" for value in values[:40])
    found += f" and {len(totals) - 40} more" * (len(totals) > 40)
    is_numbered = not by_colour and max(set(values) - {WHITE}, default=0) in range(1, 64)
    if not (by_colour or is_numbered):
        # The rest are soft edges and specks.
        is_soft = len(values) > 16
        common = [v for v in values if totals[v] > SPECK_SHARE / 2]
        often = [v for v in values if 10 * seen[v] > len(surveyed) and not is_soft]
        values = sorted({*common, *often, *{0, WHITE}.intersection(values)})
    lines = [
        f"{'void' if is_numbered and value == WHITE else f'class_{number}'} = {text[value]}"
        for number, value in enumerate(values)
    ]
    return starter(f"In {len(surveyed):,} masks, the pixels have these values: {found}.", lines)


def starter(finding: str, lines: list[str]) -> InputError:
    return InputError(
        f"The labels come with no list of classes. {finding}\nSave these lines as classes.txt, "
        "put in the classes' names, and add --classes classes.txt. For the images alone, add "
        "--unlabelled.\n\n" + "\n".join(lines)
    )
