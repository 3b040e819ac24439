"""Running trials on Ray Tune."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback

from raysegda.engine.run_directory import RunDirectory
from raysegda.files import write_text
from raysegda.runtime.cluster import Slots, divide
from raysegda.runtime.judge import RungJudge
from raysegda.runtime.trainer import fit
from raysegda.sweep.asha import CooperativeAsha
from raysegda.sweep.spec import Sweep, Trial

# Tune refuses 0, and a whole CPU would be taken from the workers.
DRIVER_CPUS = 0.01
ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Trials that ASHA never judges report nothing.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def run_trials(sweep: Sweep, trials: Sequence[Trial], runs: Mapping[str, RunDirectory]) -> None:
    """Run `trials`. One that fails leaves its error.txt, and the others go on."""
    widest = max((trial.config.train for trial in trials), key=lambda train: train.workers)
    slots = divide(widest, len(sweep.trials), sweep.options.concurrent)
    jobs = {trial.name: RungJudge(runs[trial.name], trial.rungs) for trial in trials}
    trainable = tune.with_parameters(_run_trial, jobs=jobs, slots=slots)
    # A sweep resumes from its own files, so Tune's are scratch.
    root = next(iter(runs.values())).path.parent
    with (
        tempfile.TemporaryDirectory(prefix=".tune-", dir=root, ignore_cleanup_errors=True) as path,
        patch.dict(os.environ, ENVIRONMENT),
    ):
        results = tune.Tuner(
            tune.with_resources(trainable, {"CPU": DRIVER_CPUS}),
            param_space={"name": tune.grid_search(list(jobs))},
            tune_config=tune.TuneConfig(
                scheduler=CooperativeAsha(sweep.options.asha, runs),
                max_concurrent_trials=slots.trials,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=path, verbose=0),
        ).fit()
        for result in (results[index] for index in range(len(results))):
            run = runs[(result.config or {})["name"]]
            if result.error and not run.error.exists():
                write_text(run.error, str(result.error))


def _run_trial(params: dict[str, Any], jobs: Mapping[str, RungJudge], slots: Slots) -> None:
    judge = jobs[params["name"]]
    if judge.steps:
        fit(judge.run, slots, judge, [TuneReportCallback()])
    else:
        fit(judge.run, slots)
