"""Time and peak memory of `prepare` and `predict` for each kind of input, at two sizes.

    python benchmarks/imagery.py [KIND ...] [--times 1 10] [--release CHECKOUT MODEL]

Each figure is of a whole command on generated files. The network is tiny and untrained, so that
the time is mostly that of reading and writing. With --release, the kind `rgb` also runs in
CHECKOUT, and both sides predict with MODEL, which that release must have written.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import inputs
import numpy as np
import psutil
import rasterio
from prepare import family_bytes

from raysegda.config.loading import load_config
from raysegda.runs.resolve import resolve
from raysegda.train.learner import Learner

COUNT, SIDE, MAP_SIDE = 10, 512, 20_000  # the map's side is that at ten times the size
PLACE = {"crs": "EPSG:32616", "transform": rasterio.Affine(0.5, 0, 733601, 0, -0.5, 3725139)}
ROOFS = [
    [x, y, x + 40, y + 8, x + 32, y + 48, x - 8, y + 40]
    for x in range(20, SIDE - 40, 100)
    for y in range(20, SIDE - 48, 100)
]
TINY = {"model.encoder": "test_resnet", "model.pretrained": False, "model.head": "mlp"}
TINY |= {"model.width": 16, "data.source_size": None, "data.target_size": None}
# A child inherits its parent's peak memory, so this small process stands between them.
METER = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024))"""


def scene(bands: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    mask = np.zeros((SIDE, SIDE), np.uint8)
    cv2.fillPoly(mask, np.reshape(ROOFS, (-1, 4, 2)), 1)
    values = np.random.default_rng(0).normal(0.4, 0.02, (SIDE, SIDE, bands)) + 0.2 * mask[..., None]
    return (values * {"uint8": 255, "float32": 1}.get(dtype, 4095)).astype(dtype), mask


def write_geotiff(path: Path, pattern: np.ndarray, side: int, **options: object) -> None:
    """`pattern` over and over, in strips as GDAL writes them by default."""
    band = np.tile(np.atleast_3d(pattern).transpose(2, 0, 1), -(-side // SIDE))[..., :side]
    shape = side, side, len(band)
    with rasterio.open(path, "w", "GTiff", *shape, dtype=band.dtype, **PLACE, **options) as file:
        for top in range(0, side, SIDE):
            file.write(band[:, : side - top], window=((top, min(top + SIDE, side)), (0, side)))


def chips(src: Path, times: int, bands: int, dtype: str, suffix: str) -> None:
    pixels, mask = scene(bands, dtype)
    for number in range(COUNT * times):
        if suffix == "tif":
            write_geotiff(src / f"images/{number}.tif", pixels, SIDE)
        else:
            cv2.imwrite(str(src / f"images/{number}.{suffix}"), pixels)
        cv2.imwrite(str(src / f"labels/{number}.png"), mask)


def one_map(src: Path, times: int) -> None:
    (pixels, mask), side = scene(4, "uint16"), round(MAP_SIDE * math.sqrt(times / 10))
    write_geotiff(src / "images/map.tif", pixels, side)
    write_geotiff(src / "labels/map.tif", mask, side, compress="packbits")


def outlines(src: Path, times: int, tool: str) -> None:
    numbers, pixels = range(COUNT * times), scene(3, "uint8")[0]
    points, labels = np.reshape(ROOFS, (-1, 4, 2)).tolist(), src / "labels"
    (src / "classes.txt").write_text("roof")
    for number in numbers:
        cv2.imwrite(str(src / f"images/{number}.jpg"), pixels)
        if tool == "yolo":
            lines = (" ".join(map(str, [0, *(np.array(roof) / SIDE)])) for roof in ROOFS)
            (labels / f"{number}.txt").write_text("\n".join(lines))
        elif tool == "labelme":
            shapes = [{"label": "roof", "points": own} for own in points]
            (labels / f"{number}.json").write_text(json.dumps({"shapes": shapes}))
    if tool == "coco":
        content = {
            "images": [{"id": k, "file_name": f"{k}.jpg"} for k in numbers],
            "categories": [{"id": 1, "name": "roof"}],
            "annotations": [
                {"image_id": k, "category_id": 1, "segmentation": [roof]}
                for k in numbers
                for roof in ROOFS
            ],
        }
        (labels / "coco.json").write_text(json.dumps(content))
    elif tool == "cvat":
        texts = (";".join(f"{x},{y}" for x, y in own) for own in points)
        drawn = "".join(f'<polygon label="roof" points="{text}"/>' for text in texts)
        size = f'width="{SIDE}" height="{SIDE}"'
        images = "".join(f'<image name="{k}.jpg" {size}>{drawn}</image>' for k in numbers)
        (labels / "cvat.xml").write_text(f"<annotations>{images}</annotations>")


TOOLS = "coco", "cvat", "labelme", "yolo"  # Their images are predicted as `rgb` is.
KINDS: dict[str, Callable[[Path, int], None]] = {
    "rgb": partial(chips, bands=3, dtype="uint8", suffix="png"),
    "grey16": partial(chips, bands=1, dtype="uint16", suffix="png"),
    "float4": partial(chips, bands=4, dtype="float32", suffix="tif"),
    "int12": partial(chips, bands=12, dtype="int16", suffix="tif"),
    "map": one_map,
    **{tool: partial(outlines, tool=tool) for tool in TOOLS},
}


def measured(checkout: Path, *arguments: object) -> list[str]:
    command = [sys.executable, "-c", METER, sys.executable, "-m", "raysegda", *map(str, arguments)]
    with psutil.Popen(command, cwd=checkout, stdout=subprocess.PIPE) as process:
        together = 0  # of Ray's processes, if it starts any
        while process.poll() is None:
            together = max(together, family_bytes(process))
            time.sleep(0.5)
        seconds, largest = map(float, process.stdout.read().split())
    return [f"{seconds:.1f}", f"{max(largest, together / 1e9):.2f}"]


def tiny_model(shards: Path, file: Path) -> Path:
    experiment = resolve(load_config(["source-only"], TINY | {"data.source": shards}))
    Learner(experiment.config, experiment.classes, inputs.device()).model().save(file)
    return file


def check_place(image: Path, mask: Path) -> None:
    with rasterio.open(image) as given, rasterio.open(mask) as found:
        if (given.crs, given.transform, given.shape) != (found.crs, found.transform, found.shape):
            sys.exit(f"{mask} does not lie where {image} does.")


def measure(kind: str, times: int, root: Path, release: list[Path] | None) -> None:
    src, checkouts = root / "src", {kind: Path(__file__).parent.parent}
    for name in ("images", "labels"):
        (src / name).mkdir(parents=True)
    (src / "classes.txt").write_text("ground\nroof")
    KINDS[kind](src, times)
    size = sum(path.stat().st_size for path in (src / "images").iterdir())
    checkouts |= {"rgb, release": release[0]} if release else {}
    for name, checkout in checkouts.items():
        shards, masks, classes = root / "shards", root / "masks", src / "classes.txt"
        cells = measured(checkout, "prepare", "folder", src, shards, "--classes", classes)
        if kind not in TOOLS:
            model = release[1].resolve() if release else tiny_model(shards, root / "m.safetensors")
            cells += measured(checkout, "predict", model, src / "images", "--out", masks)
            for image in src.glob("images/*.tif"):
                check_place(image, masks / image.name)
            shutil.rmtree(masks)
        shutil.rmtree(shards)
        print(f"| {name} | {times} | {size / 1e6:,.0f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--release", nargs=2, type=Path, metavar=("CHECKOUT", "MODEL"))
    options = parser.parse_args()
    print("| Kind | Size | MB | `prepare`: seconds | GB | `predict`: seconds | GB |")
    for kind in options.kinds or KINDS:
        for times in options.times:
            with tempfile.TemporaryDirectory() as folder:
                inputs.keep_cache_in(Path(folder))
                measure(kind, times, Path(folder), options.release if kind == "rgb" else None)


if __name__ == "__main__":
    main()
