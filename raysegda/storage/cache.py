"""What each machine keeps so as not to fetch or compute it again. It may be deleted at any time."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from raysegda.storage.files import atomic, file_stamp
from raysegda.storage.paths import StorePath

MIN_FREE_BYTES = 10 * 2**30


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raysegda")
    return Path(os.environ.get("RAYSEGDA_CACHE") or default).expanduser()


def has_room() -> bool:
    with suppress(OSError):
        cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
        return shutil.disk_usage(cache_root()).free > MIN_FREE_BYTES
    return False


def cached_place(path: Path) -> Path:
    return cache_root() / "files" / f"{file_stamp(path)}{path.suffix}"


def fetched(path: Path) -> Path:
    """A local file with the content of `path`, downloaded once by all of a machine's processes."""
    if not isinstance(path, StorePath):
        return path
    copy = cached_place(path)
    cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            with atomic(copy) as partial:
                path.download(partial)
    return copy
