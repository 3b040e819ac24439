"""The command line: arguments in, a call to `raysegda.api`, a summary out."""

import io
import json
import os
import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raysegda import api, summaries
from raysegda.errors import InputError, RaysegdaError

if TYPE_CHECKING:
    from raysegda.config.inference import Inference

app = typer.Typer(
    help="Train and sweep domain-adaptive semantic segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
job_app = typer.Typer(help="Follow or stop a detached job.", no_args_is_help=True)
app.add_typer(job_app, name="job")

Out = Annotated[str, typer.Option(metavar="DIR", help="Where the results go.")]
Register = Annotated[
    str | None, typer.Option(metavar="NAME", help="Register the model in MLflow under this name.")
]
Detach = Annotated[
    bool,
    typer.Option("--detach", help="Run as a job on the cluster whose dashboard is RAY_ADDRESS."),
]
Job = Annotated[str, typer.Argument(help="The id that --detach printed.")]
Model = Annotated[
    str, typer.Argument(help="The --out of a run or sweep, models:/NAME@champion, or a checkpoint.")
]
Window = Annotated[
    str,
    typer.Option(metavar="SIZE", help="Sliding windows, such as 512 or 1024x512; or whole."),
]
Flip = Annotated[bool, typer.Option("--flip", help="Average with the mirror image.")]
Scales = Annotated[str, typer.Option(metavar="LIST", help="Average over scales: 0.75,1,1.25.")]
Precision = Annotated[str, typer.Option(metavar="FORMAT", help="bf16, fp16 or fp32.")]


@app.command()
def demo(out: Out = "runs/demo") -> None:
    """Sweep on built-in data, write a report and register a model."""
    typer.echo("Adapting from generated day scenes to night. This takes a few minutes.", err=True)
    _conclude(api.demo(out))
    program = sys.argv[0] if Path(sys.argv[0]).name == "raysegda" else "raysegda"
    model = "models:/demo@champion"
    typer.echo("\nNext, open the report, or try:")
    for arguments in (
        ["predict", model, f"{out}/scenes/night_val/images", "--out", f"{out}/masks"],
        ["evaluate", model, f"{out}/shards/night_val"],
        ["ui"],
    ):
        typer.echo(f"  {shlex.join([program, *arguments])}")


@app.command()
def prepare(
    kind: Annotated[
        str,
        typer.Argument(help="folder, cityscapes, gta, synthia, darkzurich, acdc, bdd or cdriving."),
    ],
    src: Annotated[
        str, typer.Argument(help="Holds images/ and perhaps labels/, or a benchmark's download.")
    ],
    out: Annotated[str, typer.Argument(help="The directory or URI for the shards.")],
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="For folder: a line per class, as NAME or NAME = VALUES."
        ),
    ] = None,
) -> None:
    """Turn a dataset into Parquet shards. The same command continues it."""
    for dataset in api.prepare(kind, src, out, classes).values():
        summaries.dataset(dataset)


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
    configs, overrides = _configs_and_overrides(arguments)
    if detach:
        from raysegda.config.loading import load_config
        from raysegda.config.rules import check_combination

        check_combination(load_config(configs, overrides))
        _submit("train", configs, arguments, out, register)
    else:
        summaries.run(api.train(configs, overrides, out=out, register=register), out)


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="The sweep's YAML file.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG ...] [KEY=VALUE ...]", help="For every trial."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the results go.")] = None,
    register: Register = None,
    detach: Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the trials.")] = False,
) -> None:
    """Fill a table, or search settings with ASHA. The same command continues the sweep."""
    presets, settings = _configs_and_overrides(arguments or [])
    if dry_run:
        summaries.plan(api.plan_sweep(file, settings, presets))
    elif out is None:
        raise InputError("Add --out DIR, or --dry-run to list the trials.")
    elif detach:
        api.plan_sweep(file, settings, presets)
        _submit("sweep", [file, *presets], arguments or [], out, register)
    else:
        _conclude(api.sweep(file, settings, presets, out=out, register=register))


@app.command()
def report(directory: Annotated[str, typer.Argument(help="The --out of a sweep.")]) -> None:
    """Write a sweep's tables and report, also while it runs."""
    summaries.sweep(api.report(directory))


@app.command()
def evaluate(
    model: Model,
    dataset: Annotated[str, typer.Argument(help="A prepared dataset with labels.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the confusion matrix there.")
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
) -> None:
    """Score a model: IoU by class and mIoU, at native resolution."""
    scores = api.evaluate(model, dataset, _inference(window, flip, scales, precision), plot=plot)
    if as_json:
        typer.echo(json.dumps(asdict(scores)))
    else:
        summaries.scores(scores)


@app.command()
def predict(
    model: Model,
    images: Annotated[list[str], typer.Argument(help="Images, folders or prepared datasets.")],
    out: Out,
    overlays: Annotated[bool, typer.Option("--overlays", help="Add coloured pictures.")] = False,
    submission: Annotated[
        str | None,
        typer.Option(metavar="SERVER", help="Add the zip for cityscapes, darkzurich or acdc."),
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
) -> None:
    """Write a PNG of class indices for each image."""
    inference = _inference(window, flip, scales, precision)
    done = api.predict(model, images, out, inference, overlays=overlays, submission=submission)
    summaries.predictions(done, out)


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the store in use."""
    raise typer.Exit(api.ui(port))


@job_app.command()
def status(job: Job) -> None:
    """Print PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED."""
    from raysegda import jobs

    typer.echo(jobs.status(job))


@job_app.command()
def logs(job: Job) -> None:
    """Print what the job has printed so far."""
    from raysegda import jobs

    typer.echo(jobs.logs(job), nl=False)


@job_app.command()
def stop(job: Job) -> None:
    """Stop it as Ctrl-C would. The same command continues it."""
    from raysegda import jobs

    typer.echo("Stopping." if jobs.stop(job) else "It has ended already.")


def _submit(command: str, configs: list[str], words: list[str], out: str, name: str | None) -> None:
    from raysegda import jobs

    options = ["--out", out, *(["--register", name] if name else [])]
    job = jobs.submit(command, configs, [word for word in words if word not in configs], options)
    typer.echo(job)
    typer.echo(f"Follow it with: raysegda job status|logs|stop {job}", err=True)


def _configs_and_overrides(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    configs = [item for item in arguments if "=" not in item or os.path.isfile(item)]  # noqa: PTH113
    return configs, _overrides([item for item in arguments if item not in configs])


def _overrides(arguments: list[str]) -> dict[str, Any]:
    from raysegda.config.loading import parse_overrides

    return parse_overrides(arguments)


def _inference(window: str, flip: bool, scales: str, precision: str) -> "Inference":
    from raysegda.config.inference import Inference
    from raysegda.config.loading import build

    sides = f"[{window.replace('x', ',')}]" if "x" in window else window.replace("whole", "null")
    given = _overrides([f"window={sides}", f"scales=[{scales}]"])
    return build(Inference, given | {"flip": flip, "precision": precision})


def _conclude(outcome: api.SweepOutcome) -> None:
    summaries.sweep(outcome)
    if any(trial.standing.status == "failed" for trial in outcome.state.trials):
        raise typer.Exit(1)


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
