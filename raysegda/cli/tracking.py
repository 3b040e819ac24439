"""`ui`, `promote`, and what is said of a registered model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda.api import tracking as api
from raysegda.cli.app import app

if TYPE_CHECKING:
    from raysegda.tracking.registry import Registration


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the store in use."""
    raise typer.Exit(api.ui(port))


@app.command()
def promote(
    name: Annotated[str, typer.Argument(help="As given to --register.")],
    version: Annotated[int, typer.Argument(min=1)],
) -> None:
    """Make a version of a registered model its champion."""
    api.promote(name, version)
    print(f"models:/{name}@champion is now version {version}.")


def print_registration(entry: Registration | None) -> None:
    if entry is None:
        return
    uri, won = f"models:/{entry.name}@champion", entry.version == entry.champion_version
    if won:
        print(f"Registered as version {entry.version}, which is {uri}")
    else:
        holder = f"stays version {entry.champion_version}" if entry.champion_version else "is unset"
        print(f"Registered as version {entry.version}. {uri} {holder}.")
    if entry.reason:
        print(entry.reason)
    if not won:
        print(f"To make it the champion anyway: raysegda promote {entry.name} {entry.version}")
