"""What each machine keeps so as not to fetch or compute it again. It may be deleted at any time."""

import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from raysegda.errors import InputError
from raysegda.storage.files import atomic, file_sha256, file_stamp, write_bytes
from raysegda.storage.paths import in_store

SIZE_VARIABLE, DEFAULT_GB = "RAYSEGDA_CACHE_GB", 50
MIN_FREE_BYTES = 10 * 2**30
BLOCK_BYTES = 4096  # what even an empty file is counted as
# Shares of the limit: what a process writes between two counts, and what an eviction leaves.
UNCOUNTED, KEPT = 0.01, 0.9
LOCKS = 256

_allowance: dict[tuple[Path, int], float] = {}


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raysegda")
    return Path(os.environ.get("RAYSEGDA_CACHE") or default).expanduser()


def _entries() -> Path:
    """Eviction stays inside this folder, as the root may hold the user's own files."""
    return cache_root() / "raysegda-entries"


def size_limit() -> int:
    text = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_GB)
    with suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e9)) >= 0:
            return limit
    raise InputError(f"{SIZE_VARIABLE} is {text!r}. Give a number of gigabytes, such as 20.")


def read_entry(name: str) -> bytes | None:
    """`name` is a relative path, which says everything that the content depends on."""
    with suppress(OSError):
        return _used(_entries() / name).read_bytes()
    return None


def map_entry(name: str) -> memoryview | None:
    """As `read_entry`, but only the parts that are used are read. None if it is empty too."""
    with suppress(OSError, ValueError), _used(_entries() / name).open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return None


@contextmanager
def entry_lock(name: str) -> Iterator[None]:
    """Keeps two processes from computing one entry. Entries share locks, so never nest two."""
    with ExitStack() as stack:
        with suppress(OSError):  # Nothing is kept in a read-only cache, so nothing is waited for.
            cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
            stripe = zlib.crc32(name.encode()) % LOCKS
            stack.enter_context(FileLock(cache_root() / "raysegda-locks" / str(stripe)))
        yield


def write_entry(name: str, content: bytes) -> None:
    """Keep `content` if there is room. A cache that is full or read-only costs only time."""
    if make_room(len(content)):
        with suppress(OSError):
            write_bytes(_entries() / name, content, durable=False)


def made_file(name: str, size: int, write: Callable[[Path], None]) -> Path:
    """An entry that is needed as a file, of about `size` bytes. `write` makes it, atomically."""
    path = _entries() / name
    with entry_lock(name):
        if not path.exists():
            make_room(size)
            write(path)
    return _used(path)


def _used(path: Path) -> Path:
    with suppress(OSError):
        os.utime(path)
    return path


def make_room(size: int) -> bool:
    """Whether `size` more bytes fit, once the least recently used entries have given way."""
    folder, limit, size = _entries(), size_limit(), max(size, BLOCK_BYTES)
    try:
        cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
        if size > limit or shutil.disk_usage(cache_root()).free - size < MIN_FREE_BYTES:
            return False
    except OSError:
        return False
    if (allowance := _allowance.get((folder, limit), 0)) < size:
        allowance = min(_evict(folder, limit - size) + size, size + UNCOUNTED * limit)
    _allowance[folder, limit] = allowance - size
    return True


def _evict(folder: Path, limit: int) -> int:
    """Bring the entries under `limit`, and return how far under it they are."""
    entries = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):  # Other processes evict too.
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, BLOCK_BYTES), path))
    entries.sort(reverse=True)
    used = sum(size for _, size, _ in entries)
    goal = KEPT * limit if used > limit else limit
    while used > goal:
        _, size, path = entries.pop()
        used -= size
        with suppress(OSError):
            path.unlink()
    return limit - used


def fetched(path: Path, sha256: str | None = None) -> Path:
    """A local file with the content of `path`, downloaded once by all of a machine's processes.

    A download that lacks the checksum `sha256` is not kept, and raises ValueError.
    """
    if not (remote := in_store(path)):
        return path
    copy = _entries() / "files" / f"{sha256 or file_stamp(path)}{path.suffix}"
    cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            make_room(path.stat().st_size)
            with atomic(copy) as partial:
                remote.fs.get_file(remote.path, str(partial))
                if sha256 and file_sha256(partial) != sha256:
                    raise ValueError(f"{path} has another checksum")
    return _used(copy)
