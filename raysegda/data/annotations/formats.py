"""Reading each tool's files."""

import json
import math
import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from raysegda.data.annotations.shapes import MALFORMED, Export, Page, Shape, malformed
from raysegda.data.classes import folded, is_name
from raysegda.data.tree import Entry, split_in
from raysegda.errors import InputError

SUFFIXES = (".json", ".xml", ".txt")
YOLO_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\d+(\.0*)?([ \t,]+-?[\d.]+(e-?\d+)?){4}|\Z)", re.I)
BOXES = "Made the boxes that have no outline void, in"
CVAT_BOXES = "Filled boxes with their class, in"
CVAT_LINES = "Passed over points, lines, cuboids or skeletons, in"


def read_export(entry: Entry, stems: set[str]) -> Export | None:
    """None if the file is of no tool's format. `stems` are those of the pictures."""
    suffix, tool = entry.path.suffix.lower(), "COCO or LabelMe"
    if suffix not in SUFFIXES or (suffix == ".txt" and entry.stem not in stems):
        return None
    data = entry.file.read()
    try:
        if suffix == ".txt":
            tool = "YOLO"
            return _yolo(entry, data) if YOLO_START.match(data) else None
        if suffix == ".xml":
            tool = "CVAT"
            is_cvat = re.search(rb"<annotations[\s>]", data[:1000].replace(b"\0", b""))
            return _cvat(entry, ElementTree.fromstring(data)) if is_cvat else None
        if not re.search(rb'"(shapes|annotations|images)"\s*:', data.replace(b"\0", b"")):
            return None
        content = json.loads(data)
        if "shapes" in content:
            tool = "LabelMe"
            return _labelme(entry, content)
        tool = "COCO"
        return _coco(entry, content) if "categories" in content and "images" in content else None
    except (*MALFORMED, ElementTree.ParseError, RecursionError) as error:
        raise malformed(entry, tool, error) from error


def _name(written: object) -> str:
    if written is None or not is_name(name := folded(str(written))):
        raise ValueError(f"{written!r:.80} is not a class name")
    return name


def _box(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def _coco(entry: Entry, content: dict[str, Any]) -> Export:
    categories = sorted(content["categories"], key=lambda category: int(category["id"]))
    names = {int(category["id"]): _name(category["name"]) for category in categories}
    shapes, used = defaultdict(list), set()
    for item in content.get("annotations") or []:
        if "segments_info" in item:
            raise InputError(f"{entry} is panoptic COCO, which is not read. Export instances.")
        if (number := int(item["category_id"])) not in names:
            raise ValueError(f"the category {number} is not listed")
        used.add(number)
        if outline := item.get("segmentation"):
            is_rle = isinstance(outline, dict)
            outline = outline if is_rle or isinstance(outline[0], list) else [outline]
            shape = Shape(names[number], "rle" if is_rle else "polygons", outline)
        else:
            x, y, width, height = map(float, item["bbox"])
            shape = Shape(None, "polygons", [_box(x, y, x + width, y + height)])
        shapes[str(item["image_id"])].append(shape)
    ids = [str(image["id"]) for image in content["images"]]
    if len(set(ids)) < len(ids) or shapes.keys() - set(ids):
        raise ValueError("an image id occurs twice, or is not listed")
    split, pages = split_in(entry.stem) or entry.split, []
    for key, image in zip(ids, content["images"], strict=True):
        size = (int(image["width"]), int(image["height"])) if image.get("width") else None
        remark = BOXES if any(shape.name is None for shape in shapes[key]) else None
        pages.append(Page(entry, str(image["file_name"]), size, shapes[key], split, remark))
    # Roboflow lists the project's name as a category above the others.
    groups = {c.get("supercategory") for c in categories if c.get("supercategory") != "none"}
    is_heading = len(names) > 1 and names.get(0) in groups and 0 not in used
    heading = 0 if is_heading and categories[0].get("supercategory") == "none" else None
    classes = [name for number, name in names.items() if number != heading]
    return Export("COCO", pages, classes, is_ordered=False)


def _labelme(entry: Entry, content: dict[str, Any]) -> Export:
    shapes = [
        Shape(
            _name(shape["label"]),
            "labelme",
            (shape.get("shape_type") or "polygon", shape["points"], shape.get("mask")),
        )
        for shape in content["shapes"]
    ]
    width, height = content.get("imageWidth"), content.get("imageHeight")
    # `imagePath` goes stale when the two files are renamed.
    written = PurePosixPath(str(content.get("imagePath") or "").replace("\\", "/"))
    image = str(written) if written.stem == entry.stem else entry.stem + (written.suffix or ".*")
    size = (int(width), int(height)) if width and height else None
    return Export("LabelMe", [Page(entry, image, size, shapes, entry.split)])


def _yolo(entry: Entry, data: bytes) -> Export:
    shapes = []
    for number, line in enumerate(data.decode("utf-8-sig").splitlines(), 1):
        if not (values := [float(word) for word in line.split()]):
            continue
        label, *points = values
        if label % 1 or len(points) % 2 or len(points) < 4 or not all(-1 < v < 2 for v in points):
            raise ValueError(f"line {number} is not a class and pairs of x and y from 0 to 1")
        if len(points) == 4:
            x, y, width, height = points
            box = _box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            shapes.append(Shape(None, "relative polygon", [box]))
        else:
            shapes.append(Shape(str(int(label)), "relative polygon", [points]))
    remark = BOXES if any(shape.name is None for shape in shapes) else None
    page = Page(entry, f"{entry.stem}.*", None, shapes, entry.split, remark)
    return Export("YOLO", [page], is_ordered=False)


def _cvat(entry: Entry, root: ElementTree.Element) -> Export:
    if root.find("track") is not None:
        raise InputError(f"{entry} is CVAT for video, which is not read. Export CVAT for images.")
    pages = []
    for image in root.findall("image"):
        items = sorted(image, key=lambda item: int(item.get("z_order", 0)))
        drawn = [(item.tag, _cvat_shape(item)) for item in items if item.tag != "tag"]
        remark = CVAT_BOXES if any(tag == "box" for tag, _ in drawn) else None
        remark = CVAT_LINES if any(shape is None for _, shape in drawn) else remark
        size = int(image.attrib["width"]), int(image.attrib["height"])
        split = split_in(image.get("subset", "")) or split_in(entry.stem) or entry.split
        shapes = [shape for _, shape in drawn if shape]
        pages.append(Page(entry, image.attrib["name"], size, shapes, split, remark))
    # A label of any type that only ever tags whole images is no class either.
    tags = {tag.get("label") for tag in root.iterfind("image/tag")}
    tags -= {shape.name for page in pages for shape in page.shapes}
    labels = [label for label in root.iterfind("meta//label") if label.findtext("type") != "tag"]
    names = [_name(label.findtext("name")) for label in labels]
    return Export("CVAT", pages, [name for name in names if name not in tags])


def _cvat_shape(item: ElementTree.Element) -> Shape | None:
    def numbers(*keys: str) -> list[float]:
        return [float(word) for key in keys for word in re.split("[,;]", item.attrib[key])]

    name = _name(item.attrib["label"])
    if item.tag == "mask":
        *place, runs = (
            list(map(int, numbers(k))) for k in ("left", "top", "width", "height", "rle")
        )
        return Shape(name, "runs", (*(side for (side,) in place), runs))
    if item.tag == "polygon":
        return Shape(name, "polygons", [numbers("points")])
    if item.tag == "box":
        points = np.array(_box(*numbers("xtl", "ytl", "xbr", "ybr"))).view(complex)
    elif item.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        angles = np.linspace(0, 2 * math.pi, 360, endpoint=False)
        points = x + across * np.cos(angles) + 1j * (y + down * np.sin(angles))
    else:
        return None
    turn = np.exp(1j * math.radians(float(item.get("rotation", 0))))
    points = points.mean() + (points - points.mean()) * turn
    return Shape(name, "polygons", [points.view(float).tolist()])
