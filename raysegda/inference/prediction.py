"""Writing a mask, and perhaps an overlay and a confidence map, for each image."""

import io
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from raysegda.data.bands import MEASURED_IMAGES, Bands, empty_pixels, family, sample
from raysegda.data.dataset import Dataset
from raysegda.data.geotiff import MapWriter, writing_map
from raysegda.data.images import PALETTE, VOID, Box, colourise, encode_png, open_upright
from raysegda.data.prefetch import ahead, side_by_side
from raysegda.data.rasters import Raster, open_raster
from raysegda.data.sampling import spread
from raysegda.data.sheets import sheet, tile
from raysegda.errors import InputError, refuse
from raysegda.inference.large import probe, segment_strips
from raysegda.inference.pictures import Picture
from raysegda.inference.pictures import find_pictures as find_pictures
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.interface import Model
from raysegda.models.suiting import Reading, remarks, suited
from raysegda.storage.documents import as_csv
from raysegda.storage.outputs import Outputs

LEGEND, COLOUR_LEGEND = "legend.csv", "overlays/legend.png"
AHEAD = 3
# Unless they are to be rescaled, so many images are enough to notice a wrong range.
GLANCED_AT = 8
BYTES = np.arange(256, dtype=np.uint8)


class MaskFolder:
    """The --out of `predict`."""

    def __init__(
        self, out: Path, pictures: list[Picture], overlays: bool, confidence: bool
    ) -> None:
        """Refuses `out` if a file would be replaced that raysegda did not write."""
        self.pictures, self.overlays, self.confidence = pictures, overlays, confidence
        self._of_overlay = {p.overlay_file: p for p in pictures} if overlays else {}
        self.outputs = Outputs(out, from_release=self._is_from_release)
        names = [*(name for picture in pictures for name in picture.mask_files), LEGEND]
        names += [*self._of_overlay, COLOUR_LEGEND] if overlays else []
        names += [picture.confidence_file for picture in pictures] if confidence else []
        self.outputs.check(names)
        self._legend_due, self._has_void = overlays, False

    def _is_from_release(self, name: str) -> bool:
        """Its masks are encoded in a way that editors and libraries do not choose by themselves."""
        out, picture = self.outputs.folder, self._of_overlay.get(name)
        content = (out / name).read_bytes()
        try:
            if picture is None:
                mask = open_upright(content, name)
                return mask.mode == "L" and content == encode_png(np.asarray(mask))
            old = np.asarray(open_upright((out / f"{picture.stem}.png").read_bytes(), name))
            return content == _overlay(np.asarray(picture.decode()), old)
        except (InputError, OSError, IndexError, cv2.error):
            return False

    def write(
        self,
        model: Model,
        values: np.ndarray | None,
        advance: Callable[[int], object],
        reading: Reading | None = None,
    ) -> None:
        """A few images are in memory at a time. An unreadable one does not hold up the others.

        `values` has each class's number or colour in the masks, in place of its index.
        """
        keep_freed_memory()
        problems: list[str] = []
        model_for = _Suiting(model, self.pictures, reading or Reading())
        self.outputs.write(LEGEND, legend(model.classes, values))

        def decode(picture: Picture) -> Raster | InputError | None:
            try:
                return None if picture.is_streamed else picture.load()
            except InputError as error:
                return error

        def tasks() -> Iterator[Callable[[], Callable[[], None]]]:
            rasters = ahead(decode, self.pictures, AHEAD)
            for picture, raster in zip(self.pictures, rasters, strict=True):
                try:
                    if isinstance(raster, InputError):
                        raise raster
                    own = model_for(picture, raster.bands if raster else picture.header.bands)
                    if raster:
                        yield partial(self._segment, own, picture, raster.read(), values)
                    else:
                        self._stream(own, picture, values, advance)
                except InputError as error:
                    problems.append(str(error))

        saves = side_by_side(lambda segment: segment(), tasks(), model.at_once)
        for _ in ahead(lambda save: save(), saves, AHEAD):
            advance(1)
        if self._has_void:
            self.outputs.write(LEGEND, legend(model.classes, values, with_void=True))
        for remark in model_for.remarks:
            print(remark, file=sys.stderr)
        written = len(self.pictures) - len(problems)
        refuse(f"Wrote {written} masks, but not for these images:", problems)

    def _segment(
        self, model: Model, picture: Picture, image: np.ndarray, values: np.ndarray | None
    ) -> Callable[[], None]:
        """Returns what saves the results, which may run on another thread."""
        mask, confidence = (
            model.segment_with_confidence(image)
            if self.confidence
            else (model.segment(image), None)
        )
        if (empty := empty_pixels(image, model.intake.nodata)) is not None:
            mask, self._has_void = np.where(empty, np.uint8(VOID), mask), True
            confidence = None if confidence is None else confidence * ~empty
        shown = model.intake.picture(image) if self.overlays else None
        self._show_legend(model, shown, mask)
        return partial(self._save, picture, shown, mask, confidence, values)

    def _show_legend(self, model: Model, shown: np.ndarray | None, mask: np.ndarray) -> None:
        if self._legend_due and shown is not None:
            columns = [("image", [tile(shown)]), ("prediction", [tile(mask)])]
            self.outputs.write(COLOUR_LEGEND, sheet(columns, model.classes))
            self._legend_due = False

    def _save(
        self,
        picture: Picture,
        shown: np.ndarray | None,
        mask: np.ndarray,
        confidence: np.ndarray | None,
        values: np.ndarray | None,
    ) -> None:
        write, size = partial(self.outputs.write, durable=False), (mask.shape[1], len(mask))
        if picture.mask_files[-1].endswith(".png"):
            write(picture.mask_files[-1], mask_png(mask, values))
        if picture.header.georeference:
            with ExitStack() as stack:
                self._maps(picture, size, values, stack)(mask, confidence)
        elif confidence is not None:
            write(picture.confidence_file, encode_png(confidence))
        if shown is not None:
            write(picture.overlay_file, _overlay(shown, mask))

    def _stream(
        self,
        model: Model,
        picture: Picture,
        values: np.ndarray | None,
        advance: Callable[..., object],
    ) -> None:
        assert picture.file is not None
        parts = []
        with open_raster(picture.file) as raster, ExitStack() as stack:
            append = self._maps(picture, raster.size, values, stack)
            for strip in segment_strips(model, raster, self.overlays):
                append(strip.mask, strip.confidence)
                self._has_void |= bool(strip.mask.max() == VOID)
                parts += [strip.small] if strip.small else []
                advance(len(strip.mask) / raster.size[1])
        if parts:
            shown, mask = map(np.concatenate, zip(*parts, strict=True))
            self._show_legend(model, shown, mask)
            self.outputs.write(picture.overlay_file, _overlay(shown, mask), durable=False)

    def _maps(
        self, picture: Picture, size: Box, values: np.ndarray | None, stack: ExitStack
    ) -> Callable[[np.ndarray, np.ndarray | None], None]:
        """Opens the GeoTIFFs, and returns what appends rows of the mask and of its confidence."""

        def opened(name: str, *content: object) -> MapWriter:
            path = stack.enter_context(self.outputs.writing(name, durable=False))
            place = picture.header.georeference
            return stack.enter_context(writing_map(path, size, place, *content))  # type: ignore[arg-type]

        table = _with_void(values)
        masks = opened(
            picture.mask_file, table, int(table[VOID]) if table.ndim == 1 else None, PALETTE
        )
        confidences = opened(picture.confidence_file, BYTES) if self.confidence else None

        def append(mask: np.ndarray, confidence: np.ndarray | None) -> None:
            masks.append(mask if values is None else table[mask])
            if confidences and confidence is not None:
                confidences.append(confidence)

        return append


class _Suiting:
    """The model as it suits each picture. Pictures of one kind share their statistics."""

    def __init__(self, model: Model, pictures: list[Picture], reading: Reading) -> None:
        self._model, self._reading = model, reading
        self.remarks: dict[str, None] = {}
        self._kinds: dict[tuple[int, str], list[Picture]] = defaultdict(list)
        for picture in pictures:
            self._kinds[_kind(picture.header.bands)].append(picture)
        self._ranges: dict[tuple[int, str], Bands] = {}

    def __call__(self, picture: Picture, bands: Bands) -> Model:
        if not bands.plain and bands.low is None:
            measured = self._measured(picture, bands)
            bands = bands.model_copy(update={"low": measured.low, "high": measured.high})
        to_scale = replace(picture.header, bands=bands).to_scale
        model = suited(self._model, bands, to_scale, self._reading, picture.origin)
        self.remarks |= dict.fromkeys(remarks(model, bands))
        return model

    def _measured(self, picture: Picture, bands: Bands) -> Bands:
        if (kind := _kind(bands)) not in self._ranges:
            alike = self._kinds[kind] or [picture]
            rows = spread(MEASURED_IMAGES if self._reading.rescale else GLANCED_AT, len(alike))
            samples = [self._sample(alike[row], bands.count) for row in rows]
            self._ranges[kind] = bands.measured(samples)
        return self._ranges[kind]

    def _sample(self, picture: Picture, count: int) -> np.ndarray:
        try:
            if picture.file and picture.is_streamed:
                with open_raster(picture.file) as raster:
                    return probe(raster, self._model.intake.nodata)
            return sample(picture.decode(), self._model.intake.nodata)
        except InputError:
            return np.empty((0, count))  # It is reported when its turn comes.


def _kind(bands: Bands) -> tuple[int, str]:
    return bands.count, family(bands.dtype)


def mask_values(dataset: Dataset, classes: list[str]) -> np.ndarray:
    """For each class, the number or RGB colour that it had in the dataset's own masks."""
    manifest = dataset.manifest
    if manifest.mask_values is None:
        raise InputError(
            f"--values: {dataset.location} does not record the values in its masks. "
            "Give a labelled dataset, and prepare it again if an earlier raysegda did."
        )
    own = dict(zip(manifest.classes, manifest.mask_values, strict=True))
    if missing := [name for name in classes if own.get(name) is None]:
        raise InputError(f"--values: {dataset.location} has no value for {', '.join(missing)}.")
    values = np.array([own[name] for name in classes])
    return values.astype(np.min_scalar_type(values.max()))


def _with_void(values: np.ndarray | None) -> np.ndarray:
    """For every index. No data is 255, or white, or else the nearest below that is no class's."""
    if values is None:
        return BYTES
    free = next(
        v for v in reversed(BYTES) if not (values == v).reshape(len(values), -1).all(1).any()
    )
    return np.concatenate([values, np.full((256 - len(values), *values.shape[1:]), free)])


def mask_png(mask: np.ndarray, values: np.ndarray | None) -> bytes:
    if values is None:
        return encode_png(mask)
    table = _with_void(values)
    # OpenCV takes colours as BGR.
    return encode_png((table if table.ndim == 1 else table[:, ::-1])[mask])


def blended(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Both RGB."""
    return cv2.addWeighted(image, 0.5, colourise(mask), 0.5, 0)


def _overlay(image: np.ndarray, mask: np.ndarray) -> bytes:
    Image.fromarray(blended(image, mask)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def legend(classes: list[str], values: np.ndarray | None, with_void: bool = False) -> str:
    def shown(value: np.ndarray) -> int | str:
        return f"#{value.tobytes().hex()}" if value.ndim else int(value)

    table, named = _with_void(values), [*enumerate(classes), *[(VOID, "no data")] * with_void]
    rows = [(shown(table[k]), name, shown(PALETTE[k])) for k, name in named]
    return as_csv([("value", "class", "overlay_colour"), *rows])
