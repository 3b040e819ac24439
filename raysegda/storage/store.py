"""Paths in an object store: universal-pathlib over PyArrow's file systems, with retries."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileSystem
from upath import UPath
from upath.extensions import ProxyUPath
from upath.registry import register_implementation

from raysegda.errors import InputError
from raysegda.storage.retry import patiently

PROTOCOL = "raysegda"
OUTAGE_SIGNS = r"NETWORK_CONNECTION|UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|TIMEOUT|HTTP status 5"

# Stores that have answered this process. A wrong address or key must fail at once.
_answered: set[str] = set()


class Bucket(ArrowFSWrapper):
    """PyArrow's client takes its options from the URI and, unlike s3fs, pins no boto3."""

    protocol, root_marker = PROTOCOL, ""

    def __init__(self, uri: str, query: str) -> None:
        self.uri, self.query = uri, query
        try:
            super().__init__(FileSystem.from_uri(uri + query)[0])
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach {uri}: {error}. Check the URI.") from error
        for name in ("info", "ls", "cat_file", "pipe_file", "get_file", "put_file", "rm"):
            setattr(self, name, partial(self._patiently, getattr(self, name)))

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix(f"{PROTOCOL}://")

    @classmethod
    def _parent(cls, path: str) -> str:
        return cls._strip_protocol(path).rpartition("/")[0]

    def mkdirs(self, path: str, exist_ok: bool = False) -> None:
        """A store has no folders, and a writer may lack the right to create buckets."""

    def _patiently(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def is_outage(error: Exception) -> bool:
            return self.uri in _answered and bool(re.search(OUTAGE_SIGNS, str(error)))

        result = patiently(partial(method, *args, **kwargs), is_outage, f"the store {self.uri}")
        _answered.add(self.uri)
        return result


class _Key(UPath):
    def __init__(self, *parts: Any, **options: Any) -> None:
        # fsspec would cut the name short there, and read or write another object.
        if cut := [part for part in parts if isinstance(part, str) and "::" in part]:
            raise InputError(f"{cut[0]} holds `::`, which no name in a store may. Rename it.")
        super().__init__(*parts, **options)


fsspec.register_implementation(PROTOCOL, Bucket)
register_implementation(PROTOCOL, _Key)


class StorePath(ProxyUPath):
    """An object appears whole or not at all, so every write is atomic."""

    def __str__(self) -> str:
        """The URI that `locate` turns into this path again."""
        scheme = self.storage_options["uri"].partition("://")[0]
        return f"{scheme}://{self.path}{self.storage_options['query']}"

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

    def write_bytes(self, data: bytes) -> int:
        self.fs.pipe_file(self.path, data)
        return len(data)

    def glob(self, pattern: str, **_: Any) -> Iterator["StorePath"]:
        """In this folder only. fsspec would take brackets in the folder's name for a pattern."""
        with suppress(FileNotFoundError, NotADirectoryError):
            yield from (path for path in self.iterdir() if fnmatchcase(path.name, pattern))


def store_path(uri: str) -> StorePath:
    address, mark, options = uri.partition("?")
    scheme, _, rest = address.partition("://")
    parts = [part for part in rest.split("/") if part not in ("", ".")] or [""]
    bucket = f"{scheme}://{parts[0]}"
    return StorePath("/".join(parts), protocol=PROTOCOL, uri=bucket, query=mark + options)
