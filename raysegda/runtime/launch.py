"""From a config to a finished, tracked run."""

from raysegda.config.schema import Config
from raysegda.runs.directory import Result, RunDirectory
from raysegda.runtime.experiments import check_inputs, experiment_for
from raysegda.storage.locks import exclusive
from raysegda.tracking.registry import Registration, check_name, register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store


def run_training(
    config: Config, run: RunDirectory, name: str | None
) -> tuple[Result, Registration | None]:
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
    from raysegda.runtime.watch import watched_pool
    from raysegda.runtime.work_queue import TrainingTask

    run, train = mirror.directory, mirror.experiment.config.train
    with watched_pool({run.path.name: mirror}, run.path, train) as (pool, _):
        pool.train(TrainingTask(run))
