"""Keeping what Ray prints off the terminal, and what is being waited for on it."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import chain, count
from pathlib import Path

from rich.console import Console

from raysegda.storage.files import copy_file
from raysegda.storage.retry import WAITS

HEADING = "What Ray printed under raysegda\n"


@contextmanager
def waits_to(show: Callable[[str], object]) -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    WAITS.addHandler(handler := Handler())
    try:
        yield
    finally:
        WAITS.removeHandler(handler)


@contextmanager
def output_to(log: Path) -> Iterator[Console]:
    """Send all output to `log`, that of C code and child processes too. Yields the terminal.

    If something else has that name, the log is NAME-2.log, and so on.
    """
    others = (log.with_name(f"{log.stem}-{number}{log.suffix}") for number in count(2))
    log = next(filter(_is_free_or_ours, chain([log], others)))
    with ExitStack() as stack:
        if not isinstance(log, Path):  # An object cannot be appended to.
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            stack.callback(copy_file, local, log)
            log = local
        file = stack.enter_context(log.open("a", buffering=1, encoding="utf-8"))
        file.write(HEADING)
        terminal = sys.stderr
        if terminal is sys.__stderr__:
            terminal = stack.enter_context(os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding))
        sys.stdout.flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(sys.stdout.flush)
        stack.enter_context(redirect_stdout(file))
        stack.enter_context(redirect_stderr(file))
        console = Console(file=terminal, markup=False, highlight=False, emoji=False)
        stack.enter_context(waits_to(partial(console.print, soft_wrap=True)))
        yield console


def _is_free_or_ours(log: Path) -> bool:
    if not log.exists():
        return True
    return log.is_file() and log.read_bytes().startswith(HEADING.encode())
