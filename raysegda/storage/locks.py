"""Keeping a second command out of an output directory."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from raysegda.errors import InputError
from raysegda.storage.files import make_directory
from raysegda.storage.paths import StorePath

LOCK_FILE = ".lock"
RENEW_SECONDS = 2
# A lease that nobody renews for this long is that of a command that was killed.
LAPSE_SECONDS = 15
SETTLE_SECONDS = 0.5


def exclusive(directory: Path) -> AbstractContextManager[None]:
    """Also creates `directory`."""
    return _leased(directory) if isinstance(directory, StorePath) else _locked(directory)


def _in_use(directory: object) -> InputError:
    return InputError(
        f"{directory} is in use by another raysegda command. "
        "Wait for it, or choose another output directory."
    )


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    make_directory(directory)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _in_use(directory) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(directory: StorePath) -> Iterator[None]:
    """An object store has no locks. The holder keeps changing a file, which needs no clock."""
    lease, owner = directory / LOCK_FILE, f"{socket.gethostname()} {os.getpid()} {uuid4()}".encode()

    def holder() -> bytes | None:
        with suppress(FileNotFoundError):
            return lease.read_bytes()
        return None

    try:
        seen, deadline = holder(), time.monotonic() + LAPSE_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(SETTLE_SECONDS)
            if (now := holder()) and now != seen:
                raise _in_use(directory)
            seen = now
        lease.write_bytes(owner)
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error}\nCheck the bucket, its endpoint and the keys."
        ) from error
    # Of two commands that start together, the later write wins.
    time.sleep(SETTLE_SECONDS)
    if holder() != owner:
        raise _in_use(directory)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(OSError):
                lease.write_bytes(owner + f" {time.time()}".encode())

    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        lease.unlink(missing_ok=True)
