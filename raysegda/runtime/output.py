"""Keeping what Ray prints off the terminal."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from rich.console import Console

from raysegda.storage.paths import StorePath


@contextmanager
def _uploaded_afterwards(log: StorePath) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
        try:
            yield Path(folder, log.name)
        finally:
            log.upload(Path(folder, log.name))


@contextmanager
def output_to(log: Path) -> Iterator[Console]:
    """Send all output to `log`, that of C code and child processes too. Yields the terminal."""
    with ExitStack() as stack:
        if isinstance(log, StorePath):
            log = stack.enter_context(_uploaded_afterwards(log))
        file = stack.enter_context(log.open("a", buffering=1, encoding="utf-8"))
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
        yield Console(file=terminal, markup=False, highlight=False, emoji=False)
