"""Masks for each frame of a video, and a video of their overlays."""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from raysegda.data.bands import Bands
from raysegda.data.images import MAX_PIXELS, encode_png
from raysegda.data.prefetch import ahead, side_by_side
from raysegda.data.sheets import sheet, tile
from raysegda.errors import InputError
from raysegda.inference.prediction import AHEAD, COLOUR_LEGEND, blended, mask_png
from raysegda.models.interface import Model
from raysegda.models.suiting import Reading, suited
from raysegda.storage.outputs import Outputs

SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"}
# FFmpeg goes by the content, and would follow a playlist to other files or to a server.
CONTAINERS = re.compile(rb"RIFF....AVI |\x1aE\xdf\xa3|....(ftyp|moov|mdat|free|wide)", re.DOTALL)
# What the container says of them may be an estimate.
MISSING_SHARE, USUAL_RATE = 0.02, 25.0

Segmented = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # a frame, its mask, its confidence


def is_video(location: str) -> bool:
    path = Path(location).expanduser()
    return path.suffix.lower() in SUFFIXES and path.is_file()


class Video:
    def __init__(self, path: Path) -> None:
        """Refuses one that cannot be read."""
        self.path = path
        with self._opened() as capture:
            self.count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
            self.rate = capture.get(cv2.CAP_PROP_FPS) or USUAL_RATE
            sides = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT
            if np.prod([capture.get(side) for side in sides]) > MAX_PIXELS:
                raise InputError(f"{path} has over {MAX_PIXELS:,} pixels a frame. Scale it down.")
            if not capture.read()[0]:
                raise InputError(
                    f"No frame of {path} can be read. It is damaged, or in a codec that OpenCV "
                    "lacks. Convert it to H.264."
                )

    @contextmanager
    def _opened(self) -> Iterator[cv2.VideoCapture]:
        with self.path.open("rb") as file:
            if not CONTAINERS.match(file.read(12)):
                raise InputError(f"{self.path} is no MP4, MOV, AVI, MKV or WebM video. Convert it.")
            file.seek(0)
            capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
            try:
                yield capture
            finally:
                capture.release()

    def frames(self) -> Iterator[np.ndarray]:
        """Upright RGB."""
        with self._opened() as capture:
            while (frame := capture.read()[1]) is not None:
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


class VideoMasks:
    """One video's part of the --out of `predict`."""

    def __init__(self, video: Video, outputs: Outputs, overlays: bool, confidence: bool) -> None:
        """Refuses if a file might be replaced that raysegda did not write."""
        self.video, self.outputs, self.confidence = video, outputs, confidence
        self.stem = stem = video.path.stem
        self.overlay = f"overlays/{stem}.mp4" if overlays else None
        names = [self.overlay] if self.overlay else []
        # How many frames there are is known only at the end.
        for folder in [stem, *[f"confidence/{stem}"] * confidence]:
            there = (file.name for file in (outputs.folder / folder).glob("*.png"))
            numbered = [name for name in there if re.fullmatch(r"\d{6,}\.png", name)]
            names += [f"{folder}/{name}" for name in numbered or ["000000.png"]]
        outputs.check(names)

    def write(
        self,
        model: Model,
        values: np.ndarray | None,
        advance: Callable[[int], object],
        reading: Reading,
    ) -> list[Path]:
        """The masks. Only a few frames are in memory at a time."""
        model = suited(model, Bands(), False, reading, self.video.path)

        def segment(frame: np.ndarray) -> Segmented:
            if self.confidence:
                return frame, *model.segment_with_confidence(frame)
            return frame, model.segment(frame), None

        def save(numbered: tuple[int, Segmented]) -> tuple[str, np.ndarray | None]:
            number, (frame, mask, confidence) = numbered
            name = f"{self.stem}/{number:06}.png"
            self.outputs.write(name, mask_png(mask, values), durable=False)
            if confidence is not None:
                self.outputs.write(f"confidence/{name}", encode_png(confidence), durable=False)
            if self.overlay and number == 0:
                columns = [("image", [tile(frame)]), ("prediction", [tile(mask)])]
                self.outputs.write(COLOUR_LEGEND, sheet(columns, model.classes))
            return name, _for_encoder(blended(frame, mask)) if self.overlay else None

        masks, writer = [], None
        segmented = side_by_side(segment, self.video.frames(), model.at_once)
        with ExitStack() as stack:
            for name, overlay in ahead(save, zip(count(), segmented), AHEAD):
                if overlay is not None:
                    writer = writer or stack.enter_context(self._writer(overlay.shape[1::-1]))
                    writer.write(overlay)
                masks.append(self.outputs.folder / name)
                advance(1)
        if len(masks) < (1 - MISSING_SHARE) * self.video.count:
            print(
                f"{self.video.path} ended after {len(masks):,} of the {self.video.count:,} frames "
                "that it declares. It may be cut short or damaged.",
                file=sys.stderr,
            )
        return masks

    @contextmanager
    def _writer(self, size: tuple[int, ...]) -> Iterator[cv2.VideoWriter]:
        assert self.overlay
        with tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
            # OpenCV takes the container from the name, and has no encoder for H.264.
            file, codec = f"{folder}/overlay.mp4", cv2.VideoWriter.fourcc(*"mp4v")
            writer = cv2.VideoWriter(file, cv2.CAP_FFMPEG, codec, self.video.rate, size)
            if not writer.isOpened():
                raise InputError(
                    f"MPEG-4 cannot hold frames of {size[0]}×{size[1]} at {self.video.rate:g} a "
                    f"second, as in {self.video.path}. Leave out --overlays."
                )
            try:
                yield writer
            finally:
                writer.release()
            with self.outputs.writing(self.overlay) as partial:
                shutil.move(file, partial)


def _for_encoder(picture: np.ndarray) -> np.ndarray:
    """BGR, with even sides."""
    rows, columns = (side % 2 for side in picture.shape[:2])
    padded = cv2.copyMakeBorder(picture, 0, rows, 0, columns, cv2.BORDER_REPLICATE)
    return cv2.cvtColor(padded, cv2.COLOR_RGB2BGR)
