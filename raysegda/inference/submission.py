"""The zip file that a benchmark's test server takes."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from raysegda.config.benchmarks import CITYSCAPES_CLASSES
from raysegda.data.images import Box, encode_png, stored_size
from raysegda.data.layouts import CITYSCAPES_IDS, LAYOUTS
from raysegda.data.prefetch import ahead
from raysegda.errors import InputError, refuse, suggestion
from raysegda.inference.pictures import Picture
from raysegda.storage.outputs import Outputs

CONFIDENCE = "confidence/"
CERTAIN = 2**16 - 1
TRAIN_IDS = tuple(range(len(CITYSCAPES_CLASSES)))
CITYSCAPES_TEST_CITIES = ("berlin", "bielefeld", "bonn", "leverkusen", "mainz", "munich")
GOPRO_FRAME = r"([^_]+_frame_\d{6})(_rgb_anon)?"


@dataclass(frozen=True)
class Server:
    frame: str  # a pattern for an image's stem, whose first group names the frame
    example: str
    size: Box
    folders: tuple[str, ...]
    values: tuple[int, ...]  # of each class
    max_bytes: int | None
    test_prefixes: tuple[str, ...] = ("",)


SERVERS = {
    "cityscapes": Server(
        r"([a-z-]+_\d{6}_\d{6})(_leftImg8bit)?",
        "berlin_000000_000019_leftImg8bit",
        (2048, 1024),
        ("",),
        CITYSCAPES_IDS,
        100_000_000,
        CITYSCAPES_TEST_CITIES,
    ),
    # No pixel is marked invalid and all are certain, so only the server's mIoU means anything.
    "darkzurich": Server(
        GOPRO_FRAME,
        "GOPR0364_frame_000021_rgb_anon",
        (1920, 1080),
        ("labelTrainIds/", "labelTrainIds_invalid/", CONFIDENCE),
        TRAIN_IDS,
        None,
    ),
    "acdc": Server(
        GOPRO_FRAME,
        "GOPR0475_frame_000247_rgb_anon",
        (1920, 1080),
        ("labelTrainIds/",),
        TRAIN_IDS,
        200_000_000,
    ),
}


@dataclass(frozen=True)
class Submission:
    """A zip that was read back and holds a valid mask for each image given."""

    path: Path
    count: int
    expected: int  # by the server
    obstacles: list[str]  # why the server would still turn it down


def check_pictures(name: str, pictures: list[Picture]) -> None:
    if name not in SERVERS:
        raise InputError(
            f"--submission: {name} is not one of {', '.join(SERVERS)}.{suggestion(name, SERVERS)}"
        )
    server, problems, frames = SERVERS[name], [], set()
    for picture in pictures:
        if not (match := re.fullmatch(server.frame, picture.stem)):
            problems.append(f"{picture.origin} is not named like {server.example}.")
        elif match[1] in frames:
            problems.append(f"{picture.origin} is the frame {match[1]} again.")
        elif (size := stored_size(picture.read(), picture.origin)) != server.size:
            problems.append(
                f"{picture.origin} is {size[0]}×{size[1]}, not {server.size[0]}×{server.size[1]}."
            )
        frames.add(match and match[1])
    refuse(f"Give only the test images of {name}, as downloaded, without references:", problems)


def check_classes(classes: list[str], model: object) -> None:
    if classes != CITYSCAPES_CLASSES:
        raise InputError(
            f"--submission needs the 19 Cityscapes classes, and {model} has {', '.join(classes)}. "
            "Use a model trained on a benchmark dataset."
        )


def zip_name(name: str) -> str:
    return f"{name}_submission.zip"


def write_submission(name: str, pictures: list[Picture], outputs: Outputs) -> Submission:
    """From the masks that are among `outputs`."""
    server, path = SERVERS[name], outputs.folder / zip_name(name)
    table = np.resize(np.array(server.values, np.uint8), 256)
    certain = encode_png(np.full(server.size[::-1], CERTAIN, np.uint16))

    def convert(picture: Picture) -> bytes:
        mask = np.asarray(Image.open(outputs.folder / picture.mask_file))
        return encode_png(cv2.LUT(mask, table))

    with outputs.writing(path.name) as partial:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for picture, labels in zip(pictures, ahead(convert, pictures, 4), strict=True):
                for folder in server.folders:
                    content = certain if folder == CONFIDENCE else labels
                    archive.writestr(f"{folder}{picture.stem}.png", content)
        refuse(f"{path} failed its check:", list(zip_problems(partial, server, pictures)))
    expected = LAYOUTS[name].counts["test"]
    return Submission(path, len(pictures), expected, _obstacles(server, path, pictures, expected))


def zip_problems(path: Path, server: Server, pictures: list[Picture]) -> Iterator[str]:
    wanted = {f"{folder}{picture.stem}.png" for picture in pictures for folder in server.folders}
    with zipfile.ZipFile(path) as archive:
        yield from (f"{name} is missing" for name in sorted(wanted - set(archive.namelist())))
        for name in archive.namelist():
            mask = Image.open(io.BytesIO(archive.read(name)))
            mode = "I;16" if name.startswith(CONFIDENCE) else "L"
            if name not in wanted:
                yield f"{name} belongs to no image"
            elif (mask.size, mask.mode) != (server.size, mode):
                yield f"{name} has the wrong size or depth"
            elif mode == "L" and set(np.flatnonzero(mask.histogram())) - set(server.values):
                yield f"{name} holds a value of no class"


def _obstacles(server: Server, path: Path, pictures: list[Picture], expected: int) -> list[str]:
    obstacles = []
    if short := expected - len(pictures):
        gap = f"{short:,} are missing" if short > 0 else f"{-short:,} are too many"
        obstacles.append(f"The server expects {expected:,} images, so {gap}.")
    if others := [p.stem for p in pictures if not p.stem.startswith(server.test_prefixes)]:
        obstacles.append(f"{len(others):,} are not test images, such as {others[0]}.")
    if server.max_bytes and path.stat().st_size > server.max_bytes:
        obstacles.append(f"It is over the server's limit of {server.max_bytes // 10**6} MB.")
    return obstacles
