"""The classes file: a class per line, each with the mask values or colours that stand for it."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from raysegda.data.class_tables import HEADER_WORDS, MAX_LINE, REMEDY, Row, mapping_rows, table_rows
from raysegda.data.images import VOID, is_picture
from raysegda.data.masks import MAX_VALUE, Encoding, colour_value
from raysegda.errors import InputError

MAX_BYTES = 100_000
IGNORE = "__ignore__"  # LabelMe's name for void, which takes no number
VOID_NAMES = ("void", IGNORE)
ENTRY = re.compile(r"#([0-9a-f]{6})\b|\(\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\)|(\d+)\b", re.I | re.A)
VOC_VOID = colour_value(224, 224, 192)
STRAY = "Fix the mask, or list that in the classes file, as `NAME = VALUE` or `void = VALUE`."


@dataclass(frozen=True)
class ClassList:
    names: list[str]
    encoding: Encoding
    is_bare: bool  # It states no values.
    aliases: dict[str, int] = field(default_factory=dict)  # by name in annotation files


def read_classes(path: Path) -> ClassList:
    text = _text(path)
    lines = list(enumerate(text.rstrip().splitlines(), 1))
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return _class_list(path, mapping_rows(path, text))
    lines = lines[1:] if re.match(r"sep=[,;|\t]$", text, re.M) else lines  # Excel's hint
    is_ours = any(re.match(r"(?!\s*\d+\s*=\s*[^\W\d])[^=]*=", line) for _, line in lines)
    if not is_ours and (rows := table_rows(path, lines)):
        for row in rows:
            row.name = (
                IGNORE if row.name.lower() in (*VOID_NAMES, "ignore", "ignored") else row.name
            )
        return _class_list(path, rows)
    return _class_list(path, _own_rows(path, lines), is_bare=not is_ours)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Is it the classes file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --classes.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _own_rows(path: Path, lines: list[tuple[int, str]]) -> list[Row]:
    """A line without `=` stands for its own class number."""
    rows: list[Row] = []
    count = 0
    for number, line in lines:
        name, equals, entries = (" ".join(piece.split()) for piece in line.partition("="))
        where, row = f"{path}, line {number}", Row(number, name)
        if not name:
            raise InputError(
                f"{path} has an empty line {number}, which makes the later class numbers "
                "ambiguous. Remove it, or name that class."
            )
        if is_name(name) and re.search(
            r"\d+[ ,;]+\d+[ ,;]+\d+|#[0-9a-fA-F]{6}|[:,;] ?\d+$|^\d+ ?[:,;]", name
        ):
            raise InputError(f"{where}: {name!r} seems to hold a value or colour. {REMEDY}")
        if equals:
            _read_entries(where, entries, row)
        elif number == 1 and (HEADER_WORDS.fullmatch(name.strip('"')) or name.endswith(":")):
            raise InputError(
                f"{where}: {name!r} seems to be a heading, which would shift every class. "
                f"Remove it or, if it is a class, write `{name} = 0`."
            )
        elif name != IGNORE:
            row.numbers, row.name = [count], re.sub(r'^"(.+)"$|[,;]+$', r"\1", name)
        rows.append(row)
        # A bare `void` is a class like any other.
        row.name = IGNORE if equals and name.lower() in VOID_NAMES else row.name
        count += row.name != IGNORE
    return rows


def _read_entries(where: str, text: str, row: Row) -> None:
    words = [word.strip() for word in text.split(",")]
    if all(re.match(r"[^\W\d]", word) for word in words):
        row.aliases = words
        return
    # "128 64 128" could be three numbers or a colour.
    understood = not ENTRY.sub("", text).strip(", ") and not re.search(r"\d \d|\d{7}", text)
    for code, *channels, number in ENTRY.findall(text) if understood else []:
        if number:
            row.numbers.append(int(number))
            understood &= int(number) <= MAX_VALUE
        else:
            colour = list(bytes.fromhex(code)) if code else [int(channel) for channel in channels]
            row.colours.append(colour_value(*colour))
            understood &= max(colour) <= 255
    if not understood:
        raise InputError(
            f"{where}: cannot read {text!r}. Separate by commas numbers up to {MAX_VALUE}, or "
            "colours such as #804080 or (128, 64, 128)."
        )


def _class_list(path: Path, rows: list[Row], is_bare: bool = False) -> ClassList:
    names: list[str] = []
    numbers: dict[int, int] = {}
    colours: dict[int, int] = {}
    aliases: dict[str, int] = {}
    for row in rows:
        where = f"{path}, line {row.line}"
        if row.name.startswith("#") or not is_name(row.name) or is_picture(Path(row.name)):
            raise InputError(f"{where}: {row.name!r} is not a class name. Keep only names.")
        index = VOID if row.name == IGNORE else len(names)
        names += [] if row.name == IGNORE else [row.name]
        aliases |= dict.fromkeys(map(folded, row.aliases), index)
        for known, values in ((numbers, row.numbers), (colours, row.colours)):
            for value in values:
                if value in known:
                    raise InputError(
                        f"{where}: {row.name} repeats a value of an earlier line. "
                        "Give each value to one class, as in `road = 7, 8`."
                    )
                known[value] = index
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path} names {', '.join(repeated)} twice. Give each class one line, with all its "
            "values, as in `road = 7, 8`."
        )
    if not 1 <= len(names) <= VOID:
        raise InputError(f"{path} has {len(names)} classes. List 2 to {VOID}, one per line.")
    return ClassList(names, _encoding(path, rows, numbers, colours), is_bare, aliases)


def _encoding(
    path: Path, rows: list[Row], numbers: dict[int, int], colours: dict[int, int]
) -> Encoding:
    if numbers.get(-1) == VOID:  # as LabelMe numbers it
        del numbers[-1]
    if wrong := [number for number in numbers if not 0 <= number <= MAX_VALUE]:
        raise InputError(f"{path} has the value {wrong[0]}. Masks hold 0 to {MAX_VALUE}.")
    numbered = Encoding({VOID: VOID} | numbers, STRAY)
    if not colours:
        return numbered
    if any(bool(row.numbers) != bool(numbers) or (numbers and not row.colours) for row in rows):
        raise InputError(f"{path} mixes colours and numbers. Give every class a colour, or none.")
    if path.name == "labelmap.txt":
        # CVAT also exports masks of the line numbers, and VOC outlines its objects in cream.
        numbered = Encoding({VOID: VOID} | dict(enumerate(colours.values())), STRAY)
        colours = {VOC_VOID: VOID} | colours
    elif not numbers:
        return Encoding(colours, STRAY, by_colour=True)
    is_grey = all(colour == (colour & 255) * 0x010101 for colour in colours.keys() - {VOC_VOID})
    return Encoding(colours, STRAY, by_colour=True, numbered=None if is_grey else numbered)


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_LINE and not re.search(r"[\x00-\x1f\x7f-\x9f\ufeff]", text)


def folded(name: str) -> str:
    """A class name as the same text, whichever system wrote it."""
    return unicodedata.normalize("NFC", " ".join(name.split()))
