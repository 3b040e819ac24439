"""`train`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.display import live_table
from raysegda.cli.jobs import submit
from raysegda.cli.options import Detach, Out, Register, configs_and_overrides
from raysegda.cli.tracking import print_registration
from raysegda.runtime import display

if TYPE_CHECKING:
    from raysegda.api import TrainOutcome

# For every command that trains.
display.on_terminal = live_table


@app.command()
def train(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="CONFIG... [KEY=VALUE ...]", help="Presets or YAML files."),
    ],
    out: Out,
    register: Register = None,
    detach: Detach = False,
) -> None:
    """Train one run. The same command continues it."""
    configs, overrides = configs_and_overrides(arguments)
    if detach:
        from raysegda.config.loading import load_config
        from raysegda.config.rules import check_combination

        check_combination(load_config(configs, overrides))
        submit("train", configs, arguments, out, register)
    else:
        import raysegda.runtime.preload  # noqa: F401

        print_run(api.train(configs, overrides, out=out, register=register), out)


def print_run(outcome: TrainOutcome, out: str) -> None:
    from raysegda.data.metrics import headline

    result = outcome.result
    score = (
        ", unscored as there is no data.val"
        if result.miou is None
        else f", {headline(result.miou, result.iou or {})} on data.val"
    )
    print(f"Finished {result.steps} steps{score}. The model is in {out}")
    for caveat in outcome.caveats:
        print(caveat)
    print_registration(outcome.registration)
