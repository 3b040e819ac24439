"""`demo`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import Out
from raysegda.cli.sweeps import conclude


@app.command()
def demo(out: Out = "runs/demo") -> None:
    """Sweep on built-in data, write a report and register a model."""
    typer.echo("Adapting from generated day scenes to night. This takes a few minutes.", err=True)
    conclude(api.demo(out))
    program = sys.argv[0] if Path(sys.argv[0]).name == "raysegda" else "raysegda"
    model = "models:/demo@champion"
    typer.echo("\nNext, open the report, or try:")
    for arguments in (
        ["predict", model, f"{out}/scenes/night_val/images", "--out", f"{out}/masks"],
        ["evaluate", model, f"{out}/shards/night_val"],
        ["ui"],
    ):
        typer.echo(f"  {shlex.join([program, *arguments])}")
