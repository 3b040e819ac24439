"""Keeping a second command out of an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from raysegda.errors import InputError
from raysegda.storage.files import make_directory, refuse_overwriting
from raysegda.storage.paths import in_store

LOCK_FILE = ".lock"


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Also creates `directory`."""
    file = directory / LOCK_FILE
    in_use = InputError(
        f"{directory} is in use by another raysegda command. "
        "Wait for it, or choose another output directory."
    )
    if remote := in_store(file):
        from raysegda.storage.lease import Lease

        if not (lease := Lease(remote)).acquire():
            raise in_use
        with lease.kept():
            yield
        return
    make_directory(directory)
    # Ours is empty, and locking would empty any other.
    if file.exists() and file.stat().st_size:
        refuse_overwriting(directory, [LOCK_FILE])
    try:
        held = FileLock(file).acquire(blocking=False)
    except Timeout:
        raise in_use from None
    with held:
        yield
