"""From a tool's export to each image's label."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from raysegda.data.annotations.shapes import Drawing, Export, Page
from raysegda.data.class_search import own_class_list, starter
from raysegda.data.classes import IGNORE, ClassList, folded, read_classes
from raysegda.data.dataset import ADDED_BACKGROUND
from raysegda.data.images import VOID
from raysegda.data.pairing import grouped
from raysegda.data.roles import PHOTO_FOLDERS
from raysegda.data.samples import DREW, Labelling
from raysegda.data.sources import portable
from raysegda.data.tree import Entry
from raysegda.errors import InputError, refuse

BACKGROUND = "background"


def label_by_shapes(
    root: Path,
    exports: list[Export],
    pictures: list[Entry],
    photos: list[Entry],
    given: Path | None,
) -> Labelling:
    """`exports` are one tool's. They may name any of `pictures`, and leave out some `photos`."""
    tool, pages = exports[0].tool, [page for export in exports for page in export.pages]
    found = Labelling()
    numbers, background = _number_the_classes(root, exports, given, found)
    by_stem, is_photo = grouped(pictures, lambda entry: entry.stem), set(photos).__contains__
    page_of: dict[Entry, Page] = {}
    # A test split's file lists its images and nothing on them.
    drawn_on = {page.split for page in pages if page.shapes}
    for page in pages:
        name = PurePosixPath(portable(page.image))
        fitting = [e for e in by_stem.get(name.stem, []) if is_photo(e) or e.path.name == name.name]
        if not (image := _image_of(page, name, fitting, found.problems)):
            found.remark("Left out the labels of images that are missing", page.image, page.split)
            continue
        if (first := page_of.setdefault(image, page)) is not page:
            raise InputError(
                f"{image} is labelled twice, in {first.source} and in {page.source}. "
                "Choose the files with --labels."
            )
        found.sources.add(page.source)
        found.split_of[image] = page.split or image.split
        if page.split in drawn_on:
            shapes = [(VOID if s.name is None else numbers[s.name], s) for s in page.shapes]
            found.labels[image] = Drawing(
                page.source.file, tool, page.size, shapes, background, exports[0].is_ordered
            )
        if page.remark:
            found.remark(page.remark, image.stem, found.split_of[image])
    if not found.labels:
        raise InputError(
            f"None of the images that {pages[0].source} labels, such as {pages[0].image}, is in "
            f"{root}. Put them there, or give their folder as --images."
        )
    models = {image.path.parent: label for image, label in found.labels.items()}
    splits = set(found.split_of.values())
    for image in (image for image in photos if image not in page_of):
        model = models.get(image.path.parent)
        if isinstance(model, Drawing) and tool == "YOLO":
            found.split_of[image] = image.split
            found.labels[image] = Drawing(image.file, tool, None, [], background, True)
            found.remark("Took images without a label file as background", image.stem, image.split)
        elif model:
            found.leave_out(image)
        elif image.split and image.split not in splits:
            found.split_of[image] = image.split
    return found


def _image_of(
    page: Page, name: PurePosixPath, fitting: list[Entry], problems: list[str]
) -> Entry | None:
    def has_path(entry: Entry) -> bool:
        return len(name.parts) > 1 and f"/{entry.shown}".endswith(f"/{name}")

    def closeness(entry: Entry) -> tuple[int, ...]:
        shared = len(set(entry.folders) & {*page.source.folders, *name.parts})
        same = entry.path.name == name.name, entry.split == page.split
        return has_path(entry), *same, shared, entry.is_in(PHOTO_FOLDERS)

    fitting = [
        e for e in fitting if has_path(e) or not (page.split != e.split and page.split and e.split)
    ]
    fitting.sort(key=closeness, reverse=True)
    if len(fitting) > 1 and closeness(fitting[0]) == closeness(fitting[1]):
        problems.append(
            f"{page.source} labels {page.image}, which could be {fitting[0]} or {fitting[1]}. "
            "Choose the images with --images."
        )
    return fitting[0] if fitting else None


def _is_background(name: str) -> bool:
    return name.strip("_").lower() == BACKGROUND


def _number_the_classes(
    root: Path, exports: list[Export], given: Path | None, found: Labelling
) -> tuple[dict[str, int], int]:
    """The class index of each name on a shape, and of the pixels that no shape covers."""
    tool, pages = exports[0].tool, [page for export in exports for page in export.pages]
    written = sorted({s.name for page in pages for s in page.shapes if s.name is not None})
    meanings = {name: name for name in written}
    listed = [name for export in exports for name in export.classes]
    needs_list = tool == "YOLO" or not (given or listed)
    own = own_class_list(root, (page.source for page in pages)) if needs_list else None
    classes = read_classes(path) if (path := given or own) else None
    if tool == "YOLO":
        # A list without names of the dataset's own can only mean the numbers.
        named = read_classes(own) if own else None
        if not (named and classes and _knows(classes, _yolo_names(named, written).values())):
            named = classes
        meanings = _yolo_names(named, written)
        _check_yolo_numbers(named, path, written, meanings, trusted=path == own)
    names = classes.names if classes else [*dict.fromkeys(listed + written)]
    names = [name for name in names if name != IGNORE]
    aliases = classes.aliases if classes else {}
    if not any(map(_is_background, [*names, *aliases])):
        names, aliases = [BACKGROUND, *names], {k: min(v + 1, VOID) for k, v in aliases.items()}
        found.remark(ADDED_BACKGROUND)
    if not 2 <= len(names) <= VOID:
        raise InputError(
            f"The labels have {len(names)} classes, and there may be 2 to {VOID}. Give --classes, "
            "with lines such as `vehicle = car, bus`."
        )
    known = {IGNORE: VOID} | {folded(name): k for k, name in enumerate(names)} | aliases
    refuse(
        f"{path} lacks these labels. Give each a line, or add it to a line such as "
        "`vehicle = car, bus` or `void = car`:",
        sorted(set(meanings.values()) - known.keys()),
    )
    background = next(index for name, index in reversed(known.items()) if _is_background(name))
    found.classes = names
    found.remark(f"Classes from {path or f'the {tool} labels'}")
    rest = "void" if background == VOID else names[background]
    top = "later" if exports[0].is_ordered else "smaller"
    found.remark(f"{DREW} {tool}, the {top} on top. Pixels outside them are {rest}.")
    return {name: known[meaning] for name, meaning in meanings.items()}, background


def _knows(classes: ClassList, names: Iterable[str]) -> bool:
    return set(names) <= {*map(folded, classes.names), *classes.aliases, IGNORE}


def _yolo_names(classes: ClassList | None, numbers: list[str]) -> dict[str, str]:
    indices = classes.encoding.classes if classes else {}
    names = dict(enumerate(map(folded, classes.names if classes else []))) | {VOID: IGNORE}
    return {number: names[indices[int(number)]] for number in numbers if int(number) in indices}


def _check_yolo_numbers(
    classes: ClassList | None,
    path: Path | None,
    numbers: list[str],
    meanings: dict[str, str],
    trusted: bool,
) -> None:
    numbers = sorted(numbers, key=int)
    if classes is None:
        lines = [f"{BACKGROUND} =", *(f"class_{number} = {number}" for number in numbers)]
        raise starter(f"The YOLO files hold the class numbers {', '.join(numbers)}.", lines)
    if missing := [number for number in numbers if number not in meanings]:
        raise InputError(
            f"The YOLO files hold the class numbers {', '.join(missing)}, which {path} lacks. "
            "List them there, as in `car = 2` or `void = 2`."
        )
    if classes.is_bare and not trusted and _is_background(meanings.get("0", "")):
        raise InputError(
            f"{path} starts with {meanings['0']}, but YOLO's class 0 has outlines, so every name "
            "may be off by one. Remove that line, or state the numbers, as in `car = 0`."
        )
