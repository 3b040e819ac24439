"""Generated street scenes, by day and by night, for the demo and the tests."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from raysegda.data.seeding import generator
from raysegda.storage.files import write_bytes

COLOURS = {
    "sky": (135, 185, 235),
    "building": (175, 135, 115),
    "tree": (60, 135, 65),
    "sidewalk": (185, 180, 170),
    "road": (95, 95, 102),
    "car": (195, 55, 60),
    "person": (235, 190, 70),
}
CLASSES = list(COLOURS)
WIDTH, HEIGHT = 128, 96


class _Canvas:
    """Draws each shape on the image and on its label."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image, self.label = Image.new("RGB", (WIDTH, HEIGHT)), Image.new("L", (WIDTH, HEIGHT))
        self.lights = Image.new("L", (WIDTH, HEIGHT))

    def shape(self, name: str, kind: str, *points: float) -> None:
        colour = np.clip(self.rng.normal(COLOURS[name], 12), 0, 255).astype(int)
        for layer, fill in (self.image, tuple(colour)), (self.label, CLASSES.index(name)):
            getattr(ImageDraw.Draw(layer), kind)(points, fill=fill)
        getattr(ImageDraw.Draw(self.lights), kind)(points, fill=0)

    def window(self, *box: float) -> None:
        ImageDraw.Draw(self.image).rectangle(box, fill=(70, 85, 110))
        ImageDraw.Draw(self.lights).rectangle(box, fill=int(self.rng.random() < 0.3))


def draw_scene(rng: np.random.Generator, night: bool) -> tuple[np.ndarray, np.ndarray]:
    canvas = _Canvas(rng)
    horizon, centre = rng.uniform(44, 56), rng.uniform(44, 84)
    canvas.shape("sky", "rectangle", 0, 0, WIDTH, horizon)
    for left in rng.uniform(-15, WIDTH, 4):
        right, top = left + rng.uniform(20, 34), rng.uniform(4, horizon - 18)
        canvas.shape("building", "rectangle", left, top, right, horizon)
        for x in np.arange(left + 3, right - 4, 7):
            for y in np.arange(top + 4, horizon - 6, 8):
                canvas.window(x, y, x + 2, y + 3)
    canvas.shape("sidewalk", "rectangle", 0, horizon, WIDTH, HEIGHT)
    far, near = (
        (centre - 14, horizon, centre + 14, horizon),
        (centre + 70, HEIGHT, centre - 70, HEIGHT),
    )
    canvas.shape("road", "polygon", *far, *near)
    for x, radius in rng.uniform((0, 8), (WIDTH, 14), (2, 2)):
        canvas.shape("tree", "ellipse", x - radius, horizon - 2 * radius, x + radius, horizon + 3)
    for y in np.sort(rng.uniform(horizon + 10, HEIGHT - 2, 2)):
        size = 6 + 0.25 * (y - horizon)
        x = centre + rng.uniform(-1, 1) * (y - horizon)
        canvas.shape("car", "rectangle", x - size, y - 0.7 * size, x + size, y)
        canvas.shape("car", "ellipse", x - 0.7 * size, y - 1.2 * size, x + 0.7 * size, y)
    for x, y in rng.uniform((4, horizon + 8), (WIDTH - 4, HEIGHT - 8), (2, 2)):
        canvas.shape("person", "rectangle", x - 3, y - 15, x + 3, y)
        canvas.shape("person", "ellipse", x - 3, y - 21, x + 3, y - 15)

    pixels = np.asarray(canvas.image, np.float32)
    if night:
        rows, columns = np.mgrid[:HEIGHT, :WIDTH][..., None]
        lamp = np.exp(-((columns - rng.uniform(0, WIDTH)) ** 2 + (rows - horizon - 15) ** 2) / 1500)
        pixels = pixels * (np.array([0.22, 0.26, 0.4]) + lamp * np.array([0.3, 0.22, 0.03]))
        pixels[np.asarray(canvas.lights) > 0] = (190, 165, 90)
    noisy = pixels + rng.normal(0, 5, pixels.shape)
    return noisy.clip(0, 255).astype(np.uint8), np.asarray(canvas.label)


def scene_files(split: str, count: int, night: bool, labelled: bool) -> Iterator[tuple[str, bytes]]:
    """Those of a `folder` dataset. The split's name seeds it, so splits do not share scenes."""
    for number in range(count):
        image, label = draw_scene(generator(0, 0, number, split), night)
        for kind, pixels in ({"images": image} | ({"labels": label} if labelled else {})).items():
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            yield f"{kind}/{number:04d}.png", png.getvalue()


def write_scenes(folder: Path, count: int, night: bool, labelled: bool) -> None:
    for name, content in scene_files(folder.name, count, night, labelled):
        write_bytes(folder / name, content, durable=False)
