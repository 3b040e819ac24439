"""From a file name or a URI to a path."""

import re
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from raysegda.errors import InputError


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
        if (uri := urlsplit(text)).netloc not in ("", "localhost"):
            raise InputError(f"{text} names a host. Write file:///PATH, with three slashes.")
        return Path(unquote(uri.path)).resolve()

    from raysegda.storage.store import store_path

    return cast(Path, store_path(text))


def in_store(path: Path) -> Any:
    """`path` as a universal-pathlib path if it is in an object store, or else None."""
    return None if isinstance(path, Path) else path
