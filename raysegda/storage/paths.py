"""Paths in an object store, with the few methods of `Path` that runs and datasets need."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

from raysegda.errors import InputError
from raysegda.storage.retry import patiently

T = TypeVar("T")

# Stores that have answered this process. A wrong address or key must fail at once.
_answered: set[str] = set()


def locate(location: str | Path) -> Path:
    """An absolute path for a file name or a URI."""
    text = str(location)
    if "://" not in text:
        return Path(text).expanduser().resolve()
    if re.search(r"://[^/]*:.*@", text):
        raise InputError(
            "A URI holds a password, which would end up in logs and run files. Give it in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if text.startswith("file://"):
        return Path(_filesystem(text)[1]).resolve()
    address, mark, options = text.partition("?")
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return cast(Path, StorePath(f"{scheme}://{bucket}", PurePosixPath(key), mark + options))


@cache
def _filesystem(uri: str) -> tuple[Any, str]:
    from pyarrow import fs

    try:
        return fs.FileSystem.from_uri(uri)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach {uri}: {error}. Check the URI.") from error


def _is_outage(error: Exception) -> bool:
    signs = r"NETWORK_CONNECTION|UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|TIMEOUT|HTTP status 5"
    return isinstance(error, OSError) and bool(re.search(signs, str(error)))


@dataclass(frozen=True, order=True)
class StorePath:
    """An object appears whole or not at all, so every write is atomic."""

    bucket: str
    key: PurePosixPath
    options: str = ""

    def __str__(self) -> str:
        return "/".join([self.bucket, *self.key.parts]) + self.options

    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(self.bucket, self.key / name, self.options)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def resolve(self) -> "StorePath":
        return self

    def call(self, action: Callable[[Any, str], T]) -> T:
        """`action` gets PyArrow's file system and the path in it."""
        filesystem, root = _filesystem(self.bucket + self.options)
        path = "/".join([root, *self.key.parts])
        known = self.bucket in _answered
        result = patiently(lambda: action(filesystem, path), lambda e: known and _is_outage(e))
        _answered.add(self.bucket)
        return result

    def info(self) -> Any:
        return self.call(lambda filesystem, path: filesystem.get_file_info(path))

    def exists(self) -> bool:
        return self.info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self.info().is_file

    def is_dir(self) -> bool:
        return self.info().type.name == "Directory"

    def entries(self) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self.call(
            lambda fs, path: fs.get_file_info(FileSelector(path, allow_not_found=True))
        )

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        return (self / e.base_name for e in self.entries() if fnmatchcase(e.base_name, pattern))

    def read_bytes(self) -> bytes:
        return self.call(lambda filesystem, path: filesystem.open_input_file(path).read())

    def write_bytes(self, content: bytes) -> None:
        def write(filesystem: Any, path: str) -> None:
            with filesystem.open_output_stream(path, compression=None) as file:
                file.write(content)

        self.call(write)

    def download(self, file: Path) -> None:
        from pyarrow.fs import copy_files

        self.call(lambda fs, path: copy_files(path, str(file), source_filesystem=fs))

    def upload(self, file: Path) -> None:
        from pyarrow.fs import copy_files

        self.call(lambda fs, path: copy_files(str(file), path, destination_filesystem=fs))

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self.call(lambda filesystem, path: filesystem.delete_file(path))

    def remove_tree(self) -> None:
        if self.exists():
            self.call(lambda filesystem, path: filesystem.delete_dir(path))
