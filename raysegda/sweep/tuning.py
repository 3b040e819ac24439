"""A sweep on Ray Tune: the trainable, and adapters for the searcher and the scheduler."""

import math
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, Searcher

from raysegda.config.criteria import LABEL_FREE, metric_of
from raysegda.config.loading import as_settings
from raysegda.errors import InputError
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.internals import environment
from raysegda.runtime.output import output_to
from raysegda.runtime.pool import WorkerPool
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.search import Proposer
from raysegda.sweep.spec import Sweep
from raysegda.sweep.trial import RUNG_TIME, SCORE, Schedule, SettingTrial
from raysegda.tracking.home import home

if TYPE_CHECKING:
    from raysegda.sweep.controller import SweepController

# Tune refuses 0. Trials only direct the workers, and do so from the driver's node.
SLIVER = 0.001
ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # A baseline may have no score. check_tuning has looked at the names.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
UNSUPPORTED = (
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.HyperBandScheduler,
    schedulers.ResourceChangingScheduler,
)


def check_tuning(sweep: Sweep) -> None:
    scheduler, searcher = sweep.tuning.scheduler, sweep.tuning.search_alg
    if isinstance(scheduler, UNSUPPORTED):
        raise InputError(
            f"{type(scheduler).__name__} pauses trials, or changes their settings or resources as "
            "they run, and a sweep can only stop them. Use ASHAScheduler or MedianStoppingRule."
        )
    kinds = {
        "scheduler": ([scheduler], schedulers.TrialScheduler | None),
        "search_alg": ([searcher], Searcher | BasicVariantGenerator | None),
        "callbacks": (sweep.tuning.callbacks, tune.Callback),
    }
    for name, (objects, kind) in kinds.items():
        if not all(isinstance(one, kind) for one in objects):
            raise InputError(f"{name} takes Ray Tune's own objects, and was given {objects}.")
    known = [SCORE, *dict.fromkeys(map(metric_of, (sweep.criterion, *LABEL_FREE)))]
    for metric in (getattr(one, "metric", None) or SCORE for one in (scheduler, searcher)):
        if metric not in known and not str(metric).startswith(("loss/", "val/iou/")):
            raise InputError(
                f"Trials report no {metric}. Leave `metric` out, or use one of {known}."
            )


class SettingTrainable(tune.Trainable):
    """Tune's config has the swept keys. The runs that it stands for are found by its name."""

    def setup(self, config: Any, **shared: Any) -> None:
        self._directory, self._schedule = shared["directory"], shared["schedule"]
        self._pool = shared["pool"]
        self.reset_config(config)

    def reset_config(self, new_config: Any) -> bool:
        (setting,) = self._directory.settings(self.trial_name)
        self._results = SettingTrial(setting, self._schedule).results(self._pool)
        return True

    def step(self) -> dict[str, Any]:
        return next(self._results, {"done": True})


class _Unsaved:
    """Tune pickles its searcher and scheduler. A sweep resumes from its own files instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _Replay(_Unsaved, Searcher):
    """Suggests the settings that a directory has."""

    def __init__(self, directory: SweepDirectory, waiting: list[SettingTrial]) -> None:
        super().__init__(SCORE, "max")
        self.directory, self.waiting, self.count = directory, waiting, len(waiting)
        self.live: dict[str, SettingTrial] = {}

    def _next(self, trial_id: str) -> SettingTrial | None:
        return self.waiting.pop(0)

    def suggest(self, trial_id: str) -> Any:
        if not (trial := self._next(trial_id)):
            return None if self.live else Searcher.FINISHED
        self.live[trial_id] = trial
        if trial.setting.role != "baseline":
            return trial.setting.values
        own = as_settings(trial.runs[0].experiment().config)
        return {key: own.get(key, "baseline") for key in self.directory.search()["space keys"]}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        del self.live[trial_id]


class _Search(_Replay):
    """Suggests the controller's waiting settings, and then a searcher's proposals."""

    def __init__(self, controller: "SweepController", pool: WorkerPool, last: bool) -> None:
        super().__init__(controller.directory, controller.waiting)
        self.controller, self.pool, self.last = controller, pool, last
        self.proposals = controller.sweep.proposals if last else 0
        self.proposer = Proposer(controller.sweep, _storage(self.directory))
        self.count += self.proposals
        self.replays = {trial for trial in controller.waiting if not trial.open_runs()}

    def _next(self, trial_id: str) -> SettingTrial | None:
        controller = self.controller
        if self.replays and self.replays.isdisjoint(controller.waiting):
            return None  # The scheduler and the searcher learn the past first.
        if self.proposals and not controller.waiting:
            tried = [trial.setting.values for trial in controller.trials if trial.stoppable]
            if (values := self.proposer.propose(trial_id, tried)) is not None:
                self.proposals -= 1
                controller.add(values)
        return controller.next_trial(self.live.values())

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.proposer.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.replays.discard(trial := self.live.pop(trial_id))
        trial.fail("Its Tune trial broke off. See ray.log.")
        for run in trial.runs:
            self.pool.cancel(run)
        self.controller.conclude([trial])
        if trial.stoppable:
            self.proposer.on_trial_complete(trial_id, trial.setting.values, result, error)
        if self.last and not (self.controller.waiting or self.proposals):
            self.pool.need(sum(len(trial.runs) for trial in self.live.values()))


class _Recorded(_Unsaved, schedulers.FIFOScheduler):
    """Shows a scheduler the swept settings, and keeps its decisions with their runs."""

    def __init__(self, scheduler: Any, live: dict[str, SettingTrial]) -> None:
        super().__init__()
        self._scheduler, self._live, self._shown = scheduler, live, set[str]()
        # It refuses a metric or a mode if it has its own.
        offers = (SCORE, "max"), (None, "max"), (SCORE, None)
        any(scheduler.set_search_properties(*offer) for offer in offers)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        if self._live[trial.trial_id].stoppable:
            self._shown.add(trial.trial_id)
            self._scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        # PAUSE only lets other trials go first, so it counts as CONTINUE.
        stop = trial.trial_id in self._shown and (
            self._scheduler.on_trial_result(tune_controller, trial, result) == self.STOP
        )
        if not self._live[trial.trial_id].goes_on(result, stop):
            return self.STOP
        if stop and not isinstance(self._scheduler, schedulers.ASHAScheduler):
            self.on_trial_complete(tune_controller, trial, result)  # It expects no more of it.
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if trial.trial_id in self._shown and SCORE in result:
            self._shown.remove(trial.trial_id)
            self._scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        if trial.trial_id in self._shown:
            self._scheduler.on_trial_error(tune_controller, trial)


def run_trials(
    controller: "SweepController", pool: WorkerPool, slots: int, last: bool
) -> tune.ResultGrid:
    """Run those that wait. One that fails leaves error.txt, and the others go on."""
    sweep, search = controller.sweep, _Search(controller, pool, last)
    reduction, rungs = sweep.options.asha.reduction, sweep.options.asha.rungs
    scheduler = sweep.tuning.scheduler or schedulers.ASHAScheduler(
        RUNG_TIME, max_t=reduction**rungs, reduction_factor=reduction
    )
    # Enough to fill the slots, also while one of them waits for its last seed.
    seeds = len(sweep.examples[0].configs) if last else 1
    at_once = math.ceil((slots - 1) / seeds) + 1
    callbacks = sweep.tuning.callbacks if last else ()
    return _fit(search, scheduler, callbacks, at_once, schedule=controller.schedule, pool=pool)


def replay(directory: SweepDirectory, callbacks: Sequence[Any] = ()) -> tune.ResultGrid:
    """Tune's view of what a sweep has done so far. It trains nothing."""
    schedule = Schedule(metric_of(directory.search()["criterion"]))
    begun = [s for s in directory.settings() if s.role != "source" and s.runs[0].exists()]
    search = _Replay(directory, [SettingTrial(setting, schedule) for setting in begun])
    with tempfile.TemporaryDirectory() as folder, output_to(Path(folder, "log")), ray_session():
        return _fit(search, schedulers.FIFOScheduler(), callbacks, 1, schedule=schedule, pool=None)


def _storage(directory: SweepDirectory) -> str:
    """For Tune's logs. They stay off an object store, whose outages Tune would not ride out."""
    return str((home() if "://" in str(directory.path) else directory.path) / "tune")


def _fit(
    search: _Replay, scheduler: Any, callbacks: Sequence[Any], at_once: int, **shared: Any
) -> tune.ResultGrid:
    here = f"node:{ray.util.get_node_ip_address()}"
    has_cpu = any(here in node["Resources"] and "CPU" in node["Resources"] for node in ray.nodes())
    resources = tune.PlacementGroupFactory([dict.fromkeys([here, "CPU"][: 1 + has_cpu], SLIVER)])
    trainable = tune.with_parameters(SettingTrainable, directory=search.directory, **shared)
    with environment(ENVIRONMENT):
        return tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                metric=SCORE,
                mode="max",
                search_alg=search,
                scheduler=_Recorded(scheduler, search.live),
                num_samples=search.count,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_name_creator=lambda trial: search.live[trial.trial_id].setting.name,
                trial_dirname_creator=str,
            ),
            run_config=tune.RunConfig(
                name=f"{datetime.now():%Y%m%d-%H%M%S-%f}",
                storage_path=_storage(search.directory),
                callbacks=list(callbacks),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
