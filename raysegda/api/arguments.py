"""The paths that the functions take."""

from __future__ import annotations

from pathlib import Path

from raysegda.errors import InputError

PathLike = str | Path


def local(path: PathLike) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URI. Here it must be a local path.")
    return Path(path).expanduser()
