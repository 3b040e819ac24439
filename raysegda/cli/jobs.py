"""`job`, and submitting a command as one."""

from __future__ import annotations

from typing import Annotated

import typer

from raysegda.cli.app import app

job_app = typer.Typer(help="Follow or stop a detached job.", no_args_is_help=True)
app.add_typer(job_app, name="job")


Job = Annotated[str, typer.Argument(help="The id that --detach printed.")]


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


def submit(command: str, configs: list[str], words: list[str], out: str, name: str | None) -> None:
    from raysegda import jobs

    options = ["--out", out, *(["--register", name] if name else [])]
    job = jobs.submit(command, configs, [word for word in words if word not in configs], options)
    typer.echo(job)
    typer.echo(f"Follow it with: raysegda job status|logs|stop {job}", err=True)
