"""The application, to which each module here adds its commands."""

from typing import Annotated

import typer

app = typer.Typer(
    help="Train and sweep domain-adaptive semantic segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from raysegda.storage.provenance import code_version

        typer.echo(f"raysegda {code_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass
