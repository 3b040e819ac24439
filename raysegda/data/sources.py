"""The user's files, loose or inside zip archives. They are only ever read."""

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from raysegda.errors import InputError

MAX_FILE_BYTES = 2**30
LITTER_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: Path
    member: str | None  # its name in the zip archive at `path`
    size: int
    stamp: tuple[int, ...]  # changes with the content

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        # A broken link is reported when it is read, along with every other bad file.
        status = path.stat() if path.exists() else path.lstat()
        # Renaming keeps a file's mtime, and renaming its folder keeps its ctime too.
        stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return cls(path, None, status.st_size, stamp)

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise InputError(f"{self} is over the limit of {MAX_FILE_BYTES:,} bytes. Tile it.")
        try:
            if self.member is None:
                return self.path.read_bytes()
            return _archive(self.path, self.path.stat().st_mtime_ns).read(self.member)
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}. Fix or remove it.") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {self}: {error}. Unpack the archive, or download it again."
            ) from error


@lru_cache(maxsize=32)
def _archive(path: Path, modified: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def portable(name: str) -> str:
    """A path as the same text, whichever system wrote it."""
    text = os.fsencode(name).decode(errors="replace")
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def is_litter(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name in LITTER_FOLDERS


def walk(folder: Path) -> list[Path]:
    """Every file below `folder`, in name order, without hidden files and system litter."""

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Fix or remove it.")

    found = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        # A link back to a folder above would list the same files again and again.
        above = {path.resolve() for path in (here, *here.parents)}
        folders[:] = [f for f in folders if not is_litter(f) and (here / f).resolve() not in above]
        found += [here / name for name in names if not is_litter(name)]
    return sorted(found)


def files_and_members(root: Path) -> list[SourceFile]:
    """The files below `root`, then those in the zip archives there. `root` may be an archive."""
    if not root.exists():
        raise InputError(f"There is nothing at {root}. Give the folder that holds the download.")
    paths = walk(root) if root.is_dir() else [root]
    archives = [path for path in paths if path.suffix.lower() == ".zip"]
    return [*map(SourceFile.at, paths), *(file for path in archives for file in _members(path))]


def _members(path: Path) -> Iterator[SourceFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a whole zip archive ({error}). Download it again, or move it away."
        ) from error
    for entry in entries:
        parts = portable(entry.filename).removeprefix("./").split("/")
        if not entry.is_dir() and not any(map(is_litter, parts)):
            yield SourceFile(path, entry.filename, entry.file_size, (entry.CRC,))
