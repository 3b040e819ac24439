"""Arrays that are costly to make and read at every step: mapped from the cache, not decoded."""

import io
import threading
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from math import prod

import numpy as np
from cachetools import LRUCache

from raysegda.storage.cache import entry_lock, map_entry, write_entry

# A process holds this much: mapped, and so shared, unless the cache has no room.
HELD_BYTES = 2**30
MAX_OPEN = 400  # each mapping takes a file descriptor


def _charge(array: np.ndarray) -> int:
    least = 0 if array.flags.writeable else HELD_BYTES // MAX_OPEN
    return min(max(array.nbytes, least), HELD_BYTES)


_held: LRUCache[str, np.ndarray] = LRUCache(HELD_BYTES, _charge)
_verified: set[tuple[str, bytes]] = set()  # A large frame is mapped again for most of its crops.
_holding = threading.Lock()


def cached_array(name: str, make: Callable[[], np.ndarray], once: bool = False) -> np.ndarray:
    """Read-only. With `once`, other processes that want it meanwhile wait and do not make it."""
    with _holding:
        array = _held.get(name)
    if array is None and (array := _mapped(name)) is None:
        with entry_lock(name) if once else nullcontext():
            array = _mapped_or_made(name, make)
    with _holding:
        _held[name] = array
    return array


def _mapped_or_made(name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    if (array := _mapped(name)) is not None:
        return array
    np.save(file := io.BytesIO(), made := np.ascontiguousarray(make()), allow_pickle=False)
    file.write(zlib.crc32(file.getvalue()).to_bytes(4))
    write_entry(name, file.getvalue())
    return made if (array := _mapped(name)) is None else array


def _mapped(name: str) -> np.ndarray | None:
    """None if it is missing or damaged. An entry is a .npy file, then its checksum."""
    if (entry := map_entry(name)) is None:
        return None
    checksum = bytes(entry[-4:])
    if (name, checksum) not in _verified and zlib.crc32(entry[:-4]).to_bytes(4) != checksum:
        return None
    _verified.add((name, checksum))
    np.lib.format.read_magic(header := io.BytesIO(entry[:256]))
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(entry, dtype, prod(shape), header.tell()).reshape(shape)
