"""`ui`, and what is said of a registered model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app

if TYPE_CHECKING:
    from raysegda.tracking.registry import Registration


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the store in use."""
    raise typer.Exit(api.ui(port))


def print_registration(entry: Registration | None) -> None:
    if entry is None:
        return
    uri = f"models:/{entry.name}@champion"
    if entry.version == entry.champion_version:
        print(f"Registered as version {entry.version}, which is {uri}")
    else:
        print(
            f"Registered as version {entry.version}. {uri} stays version {entry.champion_version}."
        )
