"""A folder on a disk or in an object store."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from raysegda.errors import InputError
from raysegda.files import atomic, exclusive


def absolute(location: str | Path) -> str:
    """A location that means the same in every process."""
    if "://" not in str(location):
        return str(Path(location).expanduser().resolve())
    if re.search(r"://[^/]*:.*@", str(location)):
        raise InputError(
            "A URI holds a password, which would end up in logs and run files. Give it in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return str(location).rstrip("/")


def below(location: str, name: str) -> str:
    """The folder `name` inside `location`, which keeps a URI's options."""
    base, mark, options = location.partition("?") if "://" in location else (location, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{options}" if name else location


class Folder:
    _root: str

    def __init__(self, location: str | Path) -> None:
        self.location = absolute(location)
        try:
            self._fs, self._root = (
                fs.FileSystem.from_uri(self.location)
                if "://" in self.location
                else (fs.LocalFileSystem(), self.location)
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach {location}: {error}. Check the URI.") from error
        self.local = Path(self._root) if isinstance(self._fs, fs.LocalFileSystem) else None

    def open(self, name: str) -> pa.NativeFile:
        return self._fs.open_input_file(f"{self._root}/{name}")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def sizes(self, inside: str = "") -> dict[str, int]:
        """The bytes of each file, by name."""
        selector = fs.FileSelector(f"{self._root}/{inside}".rstrip("/"), allow_not_found=True)
        return {i.base_name: i.size for i in self._fs.get_file_info(selector) if i.is_file}

    @contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        """A file that a killed process never leaves half-written."""
        if self.local:
            with atomic(self.local / name) as partial, pa.OSFile(str(partial), "w") as file:
                yield file
        else:
            with self._fs.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                yield file

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        self._fs.delete_file(f"{self._root}/{name}")

    def remove_folder(self, name: str) -> None:
        self._fs.delete_dir(f"{self._root}/{name}")

    def exclusive(self) -> AbstractContextManager[None]:
        """An object store has no locks."""
        return exclusive(self.local) if self.local else nullcontext()
