"""Errors that are shown to the user without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_PROBLEMS = 1000


class RaysegdaError(Exception):
    """The message names the cause and the remedy."""


class InputError(RaysegdaError):
    """A file, key or argument cannot be used."""


class TrainingError(RaysegdaError):
    """A run began and could not finish."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def refuse(heading: str, problems: list[str]) -> None:
    """Raise one error that lists all the problems, if there are any."""
    if not problems:
        return
    lines = problems[:MAX_LISTED_PROBLEMS]
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines)} more")
    raise InputError("\n  ".join([heading, *lines]))
