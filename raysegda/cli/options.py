"""Arguments that several commands share."""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer

Out = Annotated[str, typer.Option(metavar="DIR", help="Where the results go.")]


Register = Annotated[
    str | None, typer.Option(metavar="NAME", help="Register the model in MLflow under this name.")
]


Detach = Annotated[
    bool,
    typer.Option("--detach", help="Run as a job on the cluster whose dashboard is RAY_ADDRESS."),
]


Model = Annotated[
    str, typer.Argument(help="The --out of a run or sweep, models:/NAME@champion, or a checkpoint.")
]


def configs_and_overrides(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    configs = [item for item in arguments if "=" not in item or os.path.isfile(item)]  # noqa: PTH113
    return configs, read_overrides([item for item in arguments if item not in configs])


def read_overrides(arguments: list[str]) -> dict[str, Any]:
    from raysegda.config.loading import parse_overrides

    return parse_overrides(arguments)
