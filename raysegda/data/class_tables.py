"""Class lists as other tools write them: a row per class, with its number or colour or both."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from raysegda.data.masks import colour_value
from raysegda.errors import InputError

NUMBER = r"(?:-?[0-9]{1,6}(?:\.0+)?|#[0-9a-fA-F]{6})"
NUMBERS = rf"{NUMBER}(?: +{NUMBER})*"
CELL = re.compile(r'\s*"[^"]*"|[^,;:|=\t]+')
HEADER_WORDS = re.compile(
    r"(?:(?:class(?:es)?|categor(?:y|ies)|labels?|names?|id|index|number|pixel|values?|colou?rs?"
    r"|rgb|list|of|[rgb]\b)[\W_]*)+",
    re.I,
)
COLUMNS = (
    r"(class|label|pixel)?[ _]?(id|index|number|value)",
    r"(class|label)?[ _]?name|class|label",
    *("r|red", "g|green", "b|blue", r"colou?r|hex([ _]?code)?"),
)
TOTAL = re.compile(r"(grand |sub)?totals?", re.I)
MAX_LINE = 1000
REMEDY = "Put each value after an equals sign, as in `road = 7` or `road = (128, 64, 128)`."


@dataclass
class Row:
    line: int
    name: str
    numbers: list[int] = field(default_factory=list)
    colours: list[int] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)  # its names in annotation files


def _cells(text: str) -> list[str]:
    text = re.sub(r"[(\[]([\d, ]+)[)\]]", r",\1,", text)
    cells = (cell.strip().strip('"').strip() for cell in CELL.findall(text))
    return [" ".join(cell.split()) for cell in cells if cell]


def _row(line: int, text: str) -> Row | None:
    """None unless `text` is one name, with a number, a colour or both."""
    cells = _cells(text)
    if len(cells) == 1:
        spaced = re.fullmatch(rf"({NUMBERS})[.)]? (?:- )?(.+)", cells[0])
        spaced = spaced or re.fullmatch(rf"(.+?)(?: -)? ({NUMBERS})", cells[0])
        cells = list(spaced.groups()) if spaced else []
    numeric = [cell for cell in cells if re.fullmatch(f"{NUMBERS}(?:, ?{NUMBERS})*", cell)]
    names = [cell for cell in cells if cell not in numeric]
    words = re.findall(NUMBER, " ".join(numeric))
    colours = [int(word[1:], 16) for word in words if word[0] == "#"]
    numbers = [int(float(word)) for word in words if word[0] != "#"]
    if len(numbers) >= 3 and all(0 <= number <= 255 for number in numbers[-3:]):
        colours.append(colour_value(*numbers[-3:]))
        del numbers[-3:]
    fits = len(names) == 1 and words and len(numbers) <= 1 and len(colours) <= 1
    return Row(line, names[0], numbers, colours) if fits else None


def _by_header(lines: list[tuple[int, str]]) -> list[tuple[int, str]] | None:
    """The rows as number, name and colour, if a header names those columns among any others."""
    header, *rows = (_cells(text) for _, text in lines)
    found = [
        [k for k, title in enumerate(header) if re.fullmatch(pattern, title, re.I)]
        for pattern in COLUMNS
    ]
    numbers, names, *colours = map(len, found)
    has_colours = colours in ([1, 1, 1, 0], [0, 0, 0, 1])
    if names != 1 or numbers > 1 or not (has_colours or (numbers and not any(colours))):
        return None
    # A column of colours under another title must not be dropped.
    colour_titles = sum(bool(re.search("colou?r|rgb|hex", title, re.I)) for title in header)
    if any(len(row) != len(header) for row in rows) or colour_titles > colours[-1]:
        return None
    texts = (",".join(f'"{row[k]}"' for own in found for k in own) for row in rows)
    return list(zip((number for number, _ in lines[1:]), texts, strict=True))


def table_rows(path: Path, lines: list[tuple[int, str]]) -> list[Row] | None:
    """None if the lines are bare names."""
    lines = [(n, text) for n, text in lines if _cells(text) and not re.match(r"\s*#\s", text)]
    # A spreadsheet's last row, whose sums may well look like a colour.
    if lines and any(map(TOTAL.fullmatch, _cells(lines[-1][1]))):
        lines.pop()
    titled = _by_header(lines) if lines else None
    lines = titled or lines
    rows = [_row(*line) if len(line[1]) <= MAX_LINE else None for line in lines]
    found = [row for row in rows if row]
    spaced = all(len(_cells(text)) == 1 for (_, text), row in zip(lines, rows, strict=True) if row)
    # Names such as "grade 1" and "grade 2", or one such as "2 wheeler".
    repeats = len({row.name for row in found}) < len(found)
    few = len(found) < 2 or 2 * len(found) <= len(rows)
    if not found or (spaced and not any(row.colours for row in found) and (repeats or few)):
        return None
    header = _cells(lines[0][1])
    # With a number in it, it is a mistyped class.
    is_titles = len(header) > 1 and not any(re.match(r"\d|#\w*\d", cell) for cell in header)
    if not rows[0] and not titled and (is_titles or HEADER_WORDS.fullmatch(header[0])):
        lines, rows = lines[1:], rows[1:]
    shape = len(found[0].numbers), len(found[0].colours)
    for (number, text), row in zip(lines, rows, strict=True):
        if not row or (len(row.numbers), len(row.colours)) != shape:
            raise InputError(
                f"{path}, line {number}: {text.strip()!r} is not a name and a value as line "
                f"{found[0].line} is. Remove a title or an extra column. {REMEDY}"
            )
    if shape == (1, 1) and not titled:
        _refuse_unless_numbers_lead(path, found)
    return sorted(found, key=lambda row: row.numbers)


def _refuse_unless_numbers_lead(path: Path, rows: list[Row]) -> None:
    """Of four numbers, the class's may also come last, or the fourth may be an opacity."""
    if sorted(row.numbers[0] for row in rows)[:-1] not in (
        [*range(first, first + len(rows) - 1)] for first in (0, 1)
    ):
        raise InputError(f"{path} has both numbers and colours, and it is unclear which. {REMEDY}")


def mapping_rows(path: Path, text: str) -> list[Row]:
    """From YAML or JSON: a list of names, or names with their numbers, perhaps under `names`."""
    try:
        content: Any = YAML(typ="base", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if isinstance(content, dict):
        content = content.get("names", content.get("id2label", content))
    if isinstance(content, list):
        content = {str(number): name for number, name in enumerate(content)}
    rows = []
    for line, pair in enumerate(content.items() if isinstance(content, dict) else [("", "")], 1):
        if not all(isinstance(part, str) for part in pair) or not any(map(str.isdecimal, pair)):
            raise InputError(f"{path} lists no class names. Give it `names: [road, car]`.")
        number, name = pair if pair[0].isdecimal() else pair[::-1]
        rows.append(Row(line, name.strip(), [int(number[:9])]))
    return sorted(rows, key=lambda row: row.numbers)
