"""Settling and checking a run on the driver, before Ray starts."""

from collections.abc import Sequence
from pathlib import Path

from raysegda.config.experiment import Experiment
from raysegda.config.loading import as_settings, build
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.runs.directory import RunDirectory
from raysegda.runs.resolve import resolve
from raysegda.storage.files import MLFLOW_SCHEMES, copy_file
from raysegda.tracking.registry import local_model


def experiment_for(config: Config, run: RunDirectory, out: Path) -> Experiment:
    """Resolve `config`, and refuse it if `run` holds something else."""
    settings = as_settings(config)
    if config.model.init:
        init = local_model(config.model.init)
        if config.model.init.startswith(MLFLOW_SCHEMES):
            # Only the driver talks to MLflow, and every node sees `out`.
            shared = out / "inputs" / init.name
            if not shared.exists():
                copy_file(init, shared)
            init = shared
        settings["model.init"] = str(init)
    if config.train.groups == AUTO and run.has_begun():
        # A resumed run keeps its global batch, whatever the number of workers.
        settings["train.groups"] = run.experiment().config.train.groups
    config = build(Config, settings)
    experiment = resolve(config)
    run.check(experiment)
    return experiment


def check_inputs(experiments: Sequence[Experiment]) -> None:
    if experiments:
        # Imported late, so that a finished run returns without loading torch.
        from raysegda.runs import preflight

        preflight.check_inputs(experiments)
