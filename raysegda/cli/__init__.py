"""The command line: arguments in, a call to `raysegda.api`, a summary out."""

import io
import signal
import sys

import typer

from raysegda.cli import (  # noqa: F401
    adaptation,
    datasets,
    demo,
    distillation,
    doctor,
    exporting,
    foreign,
    inference,
    jobs,
    sweeps,
    tracking,
    training,
)
from raysegda.cli.app import app
from raysegda.errors import InputError, RaysegdaError


def main() -> None:
    # A termination unwinds like Ctrl-C, so that runs are closed and Ray is shut down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="raysegda")
    except RaysegdaError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        typer.echo(f"Error: {error}\nOnce that is mended, the same command continues.", err=True)
        sys.exit(1)
