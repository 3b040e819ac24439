"""Preparing datasets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raysegda.errors import InputError, suggestion
from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.data.dataset import Dataset
from raysegda.api.arguments import PathLike, local


def prepare(
    kind: str,
    src: PathLike,
    out: PathLike,
    classes: PathLike | None = None,
    *,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    valid: PathLike | None = None,
    threshold: int | None = None,
    unlabelled: bool = False,
    nodata: float | None = None,
    tile: int | None = None,
) -> dict[str, Dataset]:
    """Write the dataset in `src` to `out`, a directory or URI, as Parquet shards.

    `kind` is `folder` or the name of a benchmark dataset. The other arguments are for `folder`:

    - `classes` is the classes file. Without one, the folder's own list is used.
    - `images`, `labels` and `valid` are each a folder or a glob, relative to `src`. Labels are
      void where the masks in `valid` are black.
    - `threshold` is the grey from which a pixel of a two-class mask is of the brighter class.
    - `unlabelled` takes only the images, and reads no labels.
    - `nodata` is a value that means no data in the images, besides what their files declare.
    - `tile` is the side of the tiles that larger images are cut into, or 0 to keep them whole.
      By default only large maps and huge images are cut.

    Returns the datasets by their folder in `out`: their split's name, or "" if there is only one.
    """
    from raysegda.data.downloads import read_download
    from raysegda.data.folder import Choices, read_folder
    from raysegda.data.layouts import LAYOUTS
    from raysegda.data.preparation import write_datasets
    from raysegda.runtime.preparing import run_jobs

    kinds, root = ["folder", *LAYOUTS], local(src).absolute()
    if kind not in kinds:
        raise InputError(f"{kind} is not one of {', '.join(kinds)}.{suggestion(kind, kinds)}")
    classes_file = local(classes) if classes else None
    choices = Choices(classes_file, images, labels, valid, threshold, unlabelled, nodata, tile)
    if kind == "folder":
        splits = read_folder(root, choices)
    elif given := [
        f"--{name}" for name, value in vars(choices).items() if value != vars(Choices())[name]
    ]:
        raise InputError(
            f"{kind} has its own layout and the 19 Cityscapes classes. Leave out {given[0]}."
        )
    else:
        splits = read_download(kind, root)
    return write_datasets(splits, root, locate(out), run_jobs)
