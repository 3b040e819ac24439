"""`distill`."""

from typing import Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import Model, Out, Register, read_overrides
from raysegda.cli.training import print_run


@app.command()
def distill(
    model: Model,
    images: Annotated[str, typer.Argument(help="The images to learn from. No labels are read.")],
    out: Out,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", help="Override the plan.")
    ] = None,
    val: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled images, to score the result.")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The classes of --val. By default, its own list."),
    ] = None,
    register: Register = None,
) -> None:
    """Train a small, fast model on what MODEL predicts for IMAGES. The same command continues."""
    settings = read_overrides(overrides or [])
    import raysegda.runtime.preload  # noqa: F401

    options = {"val": val, "classes": classes, "register": register}
    print_run(api.distill(model, images, settings, out=out, **options), out)
