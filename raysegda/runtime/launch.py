"""From a config to a finished, tracked run."""

from collections.abc import Sequence
from pathlib import Path

from raysegda.config.experiment import Experiment
from raysegda.config.loading import as_settings, build
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.engine.resolve import resolve
from raysegda.engine.run_directory import Result, RunDirectory
from raysegda.files import MLFLOW_SCHEMES, copy_file
from raysegda.locks import exclusive
from raysegda.tracking.registry import Registration, check_name, local_model, register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store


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
        from raysegda.engine import preflight

        preflight.check_inputs(experiments)


def run_training(config: Config, out: Path, name: str | None) -> tuple[Result, Registration | None]:
    run = RunDirectory(out)
    if name is not None:
        check_name(name)
    # Bad settings and data are refused before anything is created.
    experiment = experiment_for(config, run, run.path)
    with exclusive(run.path):
        if not run.result():
            check_inputs([experiment])
        store = Store()
        mirror = MirroredRun(store, run, experiment)
        try:
            if not run.result():
                _train(mirror)
        finally:
            mirror.close()
        result = run.result()
        assert result is not None
        return result, register(store, run, name, "being the final checkpoint") if name else None


def _train(mirror: MirroredRun) -> None:
    # Imported late, so that a finished run returns without loading Ray.
    from raysegda.runtime.board import Leg
    from raysegda.runtime.watch import watched_crews

    run, train = mirror.directory, mirror.experiment.config.train
    with watched_crews({run.path.name: mirror}, run.path, train) as (crews, _):
        crews.train(Leg(run))
