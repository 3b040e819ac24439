"""Writing into a user's folder without replacing any file that raysegda did not write."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from threading import Lock
from urllib.parse import quote

from raysegda.errors import refuse
from raysegda.storage.files import append_bytes, atomic, file_sha256

# A line for each file written below the folder: its name and its SHA-256.
LEDGER = ".raysegda-outputs"
MAX_LISTED = 10
EDITED, FOREIGN = "has changed since raysegda wrote it", "is not one of raysegda's"


class Outputs:
    """The files that raysegda wrote in `folder`. One that was edited since is the user's.

    `check` every name before any compute is spent, then `write` each. `option` is how the user
    chose the place. `from_release` recognises, by name, what 0.1.0 wrote, as it kept no ledger.
    """

    def __init__(
        self,
        folder: Path,
        option: str = "--out",
        from_release: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.folder, self._option, self._from_release = folder, option, from_release
        self._ledger, self._appending = folder / LEDGER, Lock()
        self._noted: dict[str, set[str]] = {}
        lines = self._ledger.read_bytes() if self._ledger.is_file() else b""
        for line in lines.decode(errors="replace").splitlines():
            key, _, digest = line.partition(" ")
            self._noted.setdefault(key, set()).add(digest)

    def lists(self, name: str) -> bool:
        """Whether raysegda ever wrote a file of that name."""
        return _key(name) in self._noted

    def wrote(self, name: str) -> bool:
        """Whether the file is there, exactly as raysegda once wrote it."""
        path, key = self.folder / name, _key(name)
        if not path.is_file():
            return False
        digest = file_sha256(path)
        if key not in self._noted and self._from_release(name):
            self._note(key, digest)
        return digest in self._noted.get(key, ())

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless each of these files is free, or is raysegda's own."""
        names = list(names)
        folders = {str(above) for name in names for above in PurePosixPath(name).parents}
        taken = [f"{self.folder / f} is a file" for f in folders if (self.folder / f).is_file()]
        # Lazily, as telling that a file is the user's may take reading it.
        taken += islice(filter(None, map(self._obstacle, names)), MAX_LISTED + 1)
        if len(taken) > MAX_LISTED:
            taken[MAX_LISTED:] = ["... and more"]
        refuse(
            f"These files would be overwritten. Choose another {self._option}, or move them away:",
            taken,
        )

    def _obstacle(self, name: str) -> str | None:
        path = self.folder / name
        if not (path.exists() or os.path.lexists(str(path))) or self.wrote(name):
            return None
        return f"{path} {EDITED if self.lists(name) else FOREIGN}"

    @contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[Path]:
        """Yield a temporary local path that becomes the file, whole or not at all."""
        with atomic(self.folder / name, durable) as partial:
            yield partial
            self.check([name])  # Again, as the user may have edited it meanwhile.
            # Noted first, so that after a kill the ledger has the file, be it the old or the new.
            self._note(_key(name), file_sha256(partial))

    def write(self, name: str, content: bytes | str, durable: bool = True) -> None:
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        with self.writing(name, durable) as partial:
            partial.write_bytes(data)

    def _note(self, key: str, digest: str) -> None:
        with self._appending:
            if digest not in self._noted.setdefault(key, set()):
                append_bytes(self._ledger, f"{key} {digest}\n".encode())
                self._noted[key].add(digest)


def _key(name: str) -> str:
    return quote(os.fsencode(name))
