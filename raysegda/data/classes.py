"""The classes file: one name per line, in the order of the values in the masks."""

from collections import Counter
from pathlib import Path

from raysegda.data.images import VOID
from raysegda.errors import InputError

MAX_BYTES = 100_000


def read_classes(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Is it the classes file?")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --classes.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    names = [" ".join(line.split()) for line in text.rstrip().splitlines()]
    for index, name in enumerate(names):
        if not name:
            raise InputError(
                f"{path} has an empty line {index + 1}, which makes the later class numbers "
                "ambiguous. Remove it, or name that class."
            )
        if name.startswith("#") or not name.isprintable():
            raise InputError(f"{path}: {name!r} is not a class name. Keep only names, in UTF-8.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} names {', '.join(repeated)} twice. Give each class its own name.")
    if not 2 <= len(names) <= VOID:
        raise InputError(f"{path} has {len(names)} lines. List 2 to {VOID} classes, one per line.")
    return names
