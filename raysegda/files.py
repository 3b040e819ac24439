"""Atomic writes, format versions and locked output directories."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from raysegda.errors import InputError

MODEL_FILE = "model.safetensors"
MLFLOW_SCHEMES = ("models:/", "runs:/")


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, whole or not at all.

    A durable file also survives a power cut, which costs a wait for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{uuid4().hex[:8]}.partial")
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def copy_file(origin: Path, copy: Path) -> None:
    """As a hard link where the disk allows, so only for files that are never changed in place."""
    with atomic(copy) as partial:
        try:
            partial.hardlink_to(origin)
        except OSError:
            shutil.copyfile(origin, partial)


def remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_version(content: Mapping[str, Any], supported: int, origin: object) -> None:
    found = content.get("format_version")
    if found is None:
        raise InputError(f"{origin} was not written by raysegda: it has no format_version.")
    if found != supported:
        raise InputError(
            f"{origin} has format version {found}, and this raysegda reads version {supported}. "
            "Upgrade raysegda."
        )


def refuse_overwriting(directory: Path, names: Iterable[str]) -> None:
    taken = sorted(name for name in names if (directory / name).exists())
    if taken:
        raise InputError(
            f"{directory} already holds {', '.join(taken)} from something else. "
            "Choose another output directory."
        )


def make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Choose another output directory."
        ) from error


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Create `directory` and keep other commands out of it."""
    make_directory(directory)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{directory} is in use by another raysegda command. "
            "Wait for it, or choose another output directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
