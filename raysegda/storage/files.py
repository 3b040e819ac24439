"""Atomic writes and format versions, on a disk or in an object store."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from raysegda.errors import InputError
from raysegda.storage.paths import in_store

MODEL_FILE = "model.safetensors"
MLFLOW_SCHEMES = ("models:/", "runs:/")
DETACHED = "RAYSEGDA_DETACHED"  # set in a Ray job, whose working directory is deleted after it


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary local path that becomes `path`, whole or not at all.

    A durable file also survives a power cut, which costs a wait for the disk.
    """
    if remote := in_store(path):
        with tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
            yield Path(folder, path.name)
            remote.fs.put_file(str(Path(folder, path.name)), remote.path)
        return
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


@contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """`path`, or a temporary copy of it under the same name."""
    if not (remote := in_store(path)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
        remote.fs.get_file(remote.path, str(Path(folder, path.name)))
        yield Path(folder, path.name)


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    if in_store(path):
        path.write_bytes(content)
        return
    with atomic(path, durable) as partial:
        partial.write_bytes(content)


def append_bytes(path: Path, content: bytes) -> None:
    if in_store(path):
        path.write_bytes((path.read_bytes() if path.exists() else b"") + content)
        return
    with path.open("ab") as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def copy_file(origin: Path, copy: Path) -> None:
    """As a hard link where the disk allows, so only for files that are never changed in place."""
    with on_disk(origin) as local, atomic(copy) as partial:
        try:
            partial.hardlink_to(local)
        except OSError:
            shutil.copyfile(local, partial)


def remove_tree(folder: Path) -> None:
    if not (remote := in_store(folder)):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        remote.fs.rm(remote.path, recursive=True)


def file_sizes(folder: Path) -> dict[str, int]:
    """By name. Empty if there is no such folder."""
    if remote := in_store(folder):
        with suppress(FileNotFoundError):
            entries = remote.fs.ls(remote.path, detail=True)
            return {Path(e["name"]).name: e["size"] for e in entries if e["type"] == "file"}
        return {}
    return {path.name: path.stat().st_size for path in folder.glob("*") if path.is_file()}


def file_stamp(path: Path) -> str:
    """Changes when the file does, and is far quicker than its checksum."""
    if remote := in_store(path):
        facts = [str(path), *map(remote.fs.info(remote.path).get, ("size", "mtime"))]
    else:
        status = path.stat()
        facts = [str(path), status.st_size, status.st_ctime_ns, status.st_ino]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def file_sha256(path: Path) -> str:
    with on_disk(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_version(content: Mapping[str, Any], supported: int, origin: object) -> None:
    found = content.get("format_version")
    if found is None:
        raise InputError(f"{origin} was not written by raysegda: it has no format_version.")
    if found not in range(1, supported + 1):
        raise InputError(
            f"{origin} has format version {found}, and this raysegda reads up to {supported}. "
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
