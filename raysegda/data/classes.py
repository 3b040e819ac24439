"""The classes file: a class per line, each with the mask values or colours that stand for it."""

import re
from collections import Counter
from pathlib import Path

from raysegda.data.images import VOID
from raysegda.data.masks import MAX_VALUE, Encoding, colour_value
from raysegda.errors import InputError

MAX_BYTES = 100_000
VOID_NAME = "void"
ENTRY = re.compile(r"#([0-9a-f]{6})\b|\(\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\)|(\d+)\b", re.I | re.A)


def read_classes(path: Path) -> tuple[list[str], Encoding]:
    """A line without `=` stands for its own class number."""
    names: list[str] = []
    values: dict[int, int] = {}
    kinds = set()
    for number, line in enumerate(_lines(path), 1):
        name, equals, entries = (piece.strip() for piece in line.partition("="))
        _check_name(path, number, name)
        is_void = bool(equals) and name.lower() == VOID_NAME
        where = f"{path}, line {number}"
        for value, is_colour in _entries(where, entries) if equals else [(len(names), False)]:
            if value in values:
                raise InputError(
                    f"{where}: {entries or value} repeats a value of an earlier line. "
                    "Give each value to one class, as in `road = 7, 8`."
                )
            values[value] = VOID if is_void else len(names)
            kinds.add(is_colour)
        names += [] if is_void else [name]
    if len(kinds) > 1:
        raise InputError(f"{path} mixes colours and numbers. Give every class a colour, or none.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path} names {', '.join(repeated)} twice. Give each class one line, with all its "
            "values, as in `road = 7, 8`."
        )
    if not 2 <= len(names) <= VOID:
        raise InputError(f"{path} has {len(names)} classes. List 2 to {VOID}, one per line.")
    by_colour = True in kinds
    remedy = "Fix the mask, or list that in the classes file, as `NAME = VALUE` or `void = VALUE`."
    return names, Encoding(values if by_colour else {VOID: VOID} | values, remedy, by_colour)


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Is it the classes file?")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --classes.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [" ".join(line.split()) for line in text.rstrip().splitlines()]


def _check_name(path: Path, number: int, name: str) -> None:
    if not name:
        raise InputError(
            f"{path} has an empty line {number}, which makes the later class numbers "
            "ambiguous. Remove it, or name that class."
        )
    if name.startswith("#") or not name.isprintable():
        raise InputError(f"{path}: {name!r} is not a class name. Keep only names, in UTF-8.")
    if re.search(r"\d+[ ,;]+\d+[ ,;]+\d+|#[0-9a-fA-F]{6}|[:,;] ?\d+$", name):
        raise InputError(
            f"{path}, line {number}: {name!r} seems to hold a value or colour. Put that after "
            "an equals sign, as in `road = 7` or `road = (128, 64, 128)`."
        )


def _entries(where: str, text: str) -> list[tuple[int, bool]]:
    """Each value, and whether it is a colour."""
    entries = []
    # "128 64 128" could be three numbers or a colour.
    understood = not ENTRY.sub("", text).strip(", ") and not re.search(r"\d \d|\d{7}", text)
    for code, *channels, number in ENTRY.findall(text) if understood else []:
        if number:
            entries.append((int(number), False))
            understood &= int(number) <= MAX_VALUE
        else:
            colour = list(bytes.fromhex(code)) if code else [int(channel) for channel in channels]
            entries.append((colour_value(*colour), True))
            understood &= max(colour) <= 255
    if not understood:
        raise InputError(
            f"{where}: cannot read {text!r}. Separate by commas numbers up to {MAX_VALUE}, or "
            "colours such as #804080 or (128, 64, 128)."
        )
    return entries
