"""`adapt`, and `suggest` for the labels that it can use."""

from typing import Annotated, Any

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import Out, Register, read_overrides
from raysegda.cli.table import print_table
from raysegda.cli.tracking import print_registration


@app.command()
def adapt(
    source: Annotated[
        str, typer.Argument(help="Labelled images: a folder or a prepared dataset. Or a model.")
    ],
    target: Annotated[str, typer.Argument(help="The images to adapt to. No labels are read.")],
    out: Out,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", help="Override the plan.")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A line per class. By default, the folder's own list."),
    ] = None,
    val: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Labelled target images, to score and choose the model."),
    ] = None,
    labelled: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Labelled target images to train on. Two can be enough."),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help="The budget: 5 on a CPU and 20 on a GPU, unless given."),
    ] = None,
    register: Register = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
) -> None:
    """Find the best model for TARGET, and whether adapting helped. The same command continues."""
    settings = read_overrides(overrides or [])
    options: dict[str, Any] = {"out": out, "classes": classes, "val": val, "minutes": minutes}
    options["labelled"] = labelled
    if dry_run:
        print(*api.plan_adapt(source, target, settings, **options).lines, sep="\n")
        return
    import raysegda.runtime.preload  # noqa: F401

    outcome = api.adapt(source, target, settings, register=register, **options)
    print_table(outcome.comparison.rows)
    print(*outcome.comparison.verdict, *outcome.sweep.state.caveats, sep="\n")
    print(f"The {outcome.chosen} model is in {out}, and the baseline in {out}/baseline")
    print_registration(outcome.registration)
    print(f"Report: {outcome.report}")


@app.command()
def suggest(
    model: Annotated[str, typer.Argument(help="A trained model, such as adapt's --out.")],
    images: Annotated[list[str], typer.Argument(help="Images, folders or prepared datasets.")],
    count: Annotated[int, typer.Option(metavar="N", help="How many you will label.")],
    out: Out,
) -> None:
    """Name the images that are most worth labelling, with the model's masks to correct in CVAT."""
    found = api.suggest(model, images, count, out)
    print(f"Of {found.surveyed:,} images, label these first:", *found.names, sep="\n  ")
    print(f"In CVAT, make a task from {out}/images with the labels {', '.join(found.classes)}.")
    print(f"Upload {found.annotations} as CVAT 1.1, and correct the model's masks.")
