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
    unlabelled: bool = False,
) -> dict[str, Dataset]:
    """Write the dataset in `src` to `out`, a directory or URI, as Parquet shards.

    `kind` is `folder`, whose labels need a `classes` file, or the name of a benchmark dataset.
    Returns the datasets by their folder in `out`, which is "" if the kind has no splits.
    """
    from raysegda.data.downloads import read_download
    from raysegda.data.folder import read_folder
    from raysegda.data.layouts import LAYOUTS
    from raysegda.data.preparation import write_datasets
    from raysegda.runtime.preparing import run_jobs

    kinds, root = ["folder", *LAYOUTS], local(src).absolute()
    if kind not in kinds:
        raise InputError(f"{kind} is not one of {', '.join(kinds)}.{suggestion(kind, kinds)}")
    if kind == "folder":
        splits = [read_folder(root, local(classes) if classes else None, unlabelled)]
    elif classes:
        raise InputError(f"{kind} has the 19 Cityscapes classes. Leave out --classes.")
    else:
        splits = read_download(kind, root)
    return write_datasets(splits, root, locate(out), run_jobs)
