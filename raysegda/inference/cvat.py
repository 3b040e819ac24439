"""Masks as "CVAT for images 1.1", which CVAT imports and `prepare` reads."""

from collections.abc import Iterable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

import numpy as np

from raysegda.data.images import PALETTE


def annotations(classes: Sequence[str], masks: Iterable[tuple[str, np.ndarray]]) -> bytes:
    """`masks` are by the images' file names. Each class of an image becomes one mask shape."""
    root = ElementTree.Element("annotations")
    SubElement(root, "version").text = "1.1"
    labels = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name, colour in zip(classes, PALETTE, strict=False):
        label = SubElement(labels, "label")
        SubElement(label, "name").text = name
        SubElement(label, "color").text = f"#{colour.tobytes().hex()}"
        SubElement(label, "type").text = "any"
    for number, (file, mask) in enumerate(masks):
        size = {"width": str(mask.shape[1]), "height": str(mask.shape[0])}
        image = SubElement(root, "image", size, id=str(number), name=file)
        for index in np.unique(mask[mask < len(classes)]):
            fixed = {"source": "auto", "occluded": "0", "z_order": "0"}
            SubElement(image, "mask", {"label": classes[index]} | fixed | _runs(mask == index))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _runs(pixels: np.ndarray) -> dict[str, str]:
    """Row by row within the bounding box, beginning with a run of pixels that are off."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    box = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    changes = np.flatnonzero(np.diff(box.ravel(), prepend=False))
    runs = ", ".join(map(str, np.diff([0, *changes, box.size])))
    place = {"left": columns[0], "top": rows[0], "width": box.shape[1], "height": box.shape[0]}
    return {"rle": runs} | {key: str(value) for key, value in place.items()}
