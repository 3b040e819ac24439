"""From a sweep file to finished trials, tables and a registered model."""

import shutil
from pathlib import Path

from raysegda.config.experiment import Experiment
from raysegda.engine.run_directory import RESULT_FILE
from raysegda.errors import InputError
from raysegda.files import MODEL_FILE, atomic, exclusive
from raysegda.runtime.launch import check_inputs, experiment_for
from raysegda.sweep.directory import CHOSEN_BY, OUTPUTS, SweepDirectory, SweepState
from raysegda.sweep.report import write_report
from raysegda.sweep.spec import Sweep, Trial
from raysegda.tracking.registry import Registration, check_name, register
from raysegda.tracking.runs import MirroredRun, TrackedRun, code_version
from raysegda.tracking.store import Store


def run_sweep(sweep: Sweep, out: Path, name: str | None) -> tuple[SweepState, Registration | None]:
    directory = SweepDirectory(out)
    if name is not None:
        check_name(name)
    directory.check(sweep)
    experiments = {t.name: experiment_for(t.config, directory.trial(t.name)) for t in sweep.trials}
    _check_comparable(experiments)
    with exclusive(directory.path):
        over = ("finished", "stopped")
        todo = [t for t in sweep.trials if directory.trial(t.name).standing().status not in over]
        check_inputs([experiments[trial.name] for trial in todo])
        store = Store()
        parent = TrackedRun(store, directory.mlflow_run_id(), directory.path.name)
        directory.claim(sweep, parent.id)
        runs = {
            trial: MirroredRun(store, directory.trial(trial), experiment, parent)
            for trial, experiment in experiments.items()
        }
        status = "failed"
        try:
            if todo:
                parent.describe(sweep.space, {"code_version": code_version()})
                parent.set_status("unfinished")
                _tune(sweep, todo, runs, directory.path)
            if all(run.sync().status in over for run in runs.values()):
                status = "finished"
        except (KeyboardInterrupt, SystemExit):
            status = "interrupted"
            raise
        finally:
            state = _conclude(directory, parent)
            parent.set_status(status)
        if name is None or state.best is None:
            return state, None
        return state, register(store, state.best.run, name, f"{CHOSEN_BY}, in a sweep")


def _check_comparable(experiments: dict[str, Experiment]) -> None:
    validation = {experiment.fingerprints.get("data.val") for experiment in experiments.values()}
    if None in validation or len(validation) > 1:
        raise InputError(
            "A sweep ranks its trials by mIoU on one labelled dataset. Set data.val=DIR."
        )


def _tune(sweep: Sweep, todo: list[Trial], runs: dict[str, MirroredRun], out: Path) -> None:
    # Imported late, so that a finished sweep returns without loading Ray.
    from raysegda.runtime.watch import watched_ray
    from raysegda.sweep.tuning import run_trials

    labelled = {
        " ".join([trial.name, *map(str, trial.values.values())]): runs[trial.name]
        for trial in sweep.trials
    }
    with watched_ray(labelled, out):
        run_trials(sweep, todo, {name: run.directory for name, run in runs.items()})


def _conclude(directory: SweepDirectory, parent: TrackedRun) -> SweepState:
    state = write_report(directory)
    if best := state.best:
        # The sweep's directory then serves as a MODEL.
        for file in (MODEL_FILE, RESULT_FILE):
            with atomic(directory.path / file) as partial:
                shutil.copyfile(best.run.path / file, partial)
        tags = {"best_trial": best.name, "best_miou": best.standing.miou, "chosen_by": CHOSEN_BY}
        parent.describe({}, tags)
    for file in OUTPUTS:
        if file not in (MODEL_FILE, RESULT_FILE):
            parent.client.log_artifact(parent.id, str(directory.path / file))
    return state
