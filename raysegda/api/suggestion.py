"""Choosing the images to label."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raysegda.api.arguments import PathLike, local
from raysegda.api.inference import load_model
from raysegda.errors import InputError
from raysegda.runtime.progress import progress_bar

if TYPE_CHECKING:
    from raysegda.inference.prediction import Picture

SUGGESTIONS, ANNOTATIONS = "suggestions.csv", "annotations.xml"
MAX_SURVEYED = 5000


@dataclass(frozen=True)
class Suggestions:
    names: list[str]  # the images' stems, best first
    classes: list[str]
    surveyed: int  # the images that they were chosen from
    annotations: Path


def suggest(
    model: PathLike, images: PathLike | Sequence[PathLike], count: int, out: PathLike
) -> Suggestions:
    """Choose the `count` of `images` (files, folders or datasets) that are most worth labelling.

    `out` gets suggestions.csv, copies of them in images/, and the model's masks for CVAT as
    annotations.xml. Of more than 5,000 images, an evenly spaced 5,000 are looked at.
    """
    from raysegda.data.prefetch import ahead
    from raysegda.data.sampling import spread
    from raysegda.inference.cvat import annotations
    from raysegda.inference.prediction import AHEAD, find_pictures
    from raysegda.storage.documents import as_csv
    from raysegda.storage.files import make_directory
    from raysegda.storage.outputs import Outputs

    folder, locations = local(out), [images] if isinstance(images, PathLike) else images
    pictures = find_pictures([str(location) for location in locations], folder)
    pictures = [pictures[index] for index in spread(MAX_SURVEYED, len(pictures))]
    if not 1 <= count <= len(pictures):
        raise InputError(f"--count is {count}. Choose from 1 to {len(pictures):,} of these images.")
    outputs = Outputs(folder)
    outputs.check([SUGGESTIONS, ANNOTATIONS])

    from raysegda.inference.selection import Survey, most_useful
    from raysegda.models.trained import TrainedModel

    loaded, surveys = load_model(model), []
    if not isinstance(loaded, TrainedModel):
        raise InputError(f"{model} shows no features. Give the model that it was exported from.")
    make_directory(folder)
    with progress_bar("Looking at the images", len(pictures)) as advance:
        for image in ahead(lambda picture: picture.decode(), pictures, AHEAD):
            surveys.append(Survey.of(loaded, image))
            advance(1)
    ranked = most_useful(surveys, count)
    chosen = {_file_name(pictures[index]): pictures[index] for index, _ in ranked}
    outputs.check(f"images/{file}" for file in chosen)
    for earlier in (folder / "images").glob("*"):
        if earlier.name not in chosen and outputs.wrote(f"images/{earlier.name}"):
            earlier.unlink()
    for file, picture in chosen.items():
        outputs.write(f"images/{file}", picture.read())
    masks = ((file, loaded.segment(picture.decode())) for file, picture in chosen.items())
    outputs.write(ANNOTATIONS, annotations(loaded.classes, masks))
    rows = [
        [rank, pictures[index].stem, f"{surveys[index].doubt.mean():.4f}", f"{coverage:.4f}"]
        for rank, (index, coverage) in enumerate(ranked, 1)
    ]
    outputs.write(SUGGESTIONS, as_csv([["rank", "name", "doubt", "coverage"], *rows]))
    names = [picture.stem for picture in chosen.values()]
    return Suggestions(names, loaded.classes, len(pictures), folder / ANNOTATIONS)


def _file_name(picture: "Picture") -> str:
    """A prepared dataset keeps its images' content, but not their endings."""
    from PIL import Image

    if Path(picture.origin).is_file():
        return Path(picture.origin).name
    content = picture.read()
    kind = "tiff" if content[:2] in (b"II", b"MM") else Image.open(io.BytesIO(content)).format
    return f"{picture.stem}.{str(kind).lower()}"
