"""What one Tune trial does: it trains the seeds of a setting, and reports their means."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.errors import TrainingError
from raysegda.runs.directory import OVER, Decision, RunDirectory
from raysegda.runtime.work_queue import TrainingTask
from raysegda.storage.files import write_text
from raysegda.sweep.spec import Rungs
from raysegda.sweep.state import StoredSetting

if TYPE_CHECKING:
    from raysegda.runtime.pool import WorkerPool

SCORE = "score"
# ASHA's clock. It counts in first rungs, so that runs of any length compare at equal shares.
RUNG_TIME = "rung_time"


@dataclass
class Schedule:
    """What the trials of a sweep have in common."""

    metric: str
    rungs: Rungs = field(default_factory=Rungs)
    stops_anywhere: bool = False  # A user's scheduler decides at every evaluation.
    # By run and step, where the checkpoint that it shares with other runs is kept.
    forks: dict[str, dict[int, Path]] = field(default_factory=dict)


class SettingTrial:
    """Its state is its runs' files. Run again, it replays what they hold and trains the rest."""

    def __init__(self, setting: StoredSetting, schedule: Schedule) -> None:
        self.setting, self.runs, self.schedule = setting, setting.runs, schedule
        self.stoppable = setting.role == "swept"

    def open_runs(self) -> list[RunDirectory]:
        return [run for run in self.runs if run.progress().status not in OVER]

    def _decisions(self) -> dict[int, Decision]:
        return {step: found for run in self.runs for step, found in run.decisions().items()}

    def goes_on(self, result: dict[str, Any], stop: bool) -> bool:
        """Record the scheduler's decision. One that was taken before a resume holds."""
        decision = self._decisions().get(result["step"])
        if decision is None:
            judged = self.schedule.stops_anywhere or RUNG_TIME in result
            # A setting that has been through to the end is not stopped for a further seed.
            if not (judged and self.stoppable) or any(run.result() for run in self.runs):
                return True
            decision = Decision(result["step"], result[SCORE], not stop)
        for run in self.open_runs():
            run.add_decision(decision)
        return decision.go_on

    def results(self, pool: "WorkerPool | None") -> Iterator[dict[str, Any]]:
        """One for each evaluation. Training waits until the next one is asked for."""
        config = self.runs[0].experiment().config
        rungs = self.schedule.rungs.of(config) if self.stoppable else {}
        pauses = list(rungs)
        if self.stoppable and self.schedule.stops_anywhere and len(self.runs) > 1:
            # The seeds may have to take turns on one worker, so none can wait there for the rest.
            every = config.train.evaluate_every
            pauses = list(range(every, config.train.steps, every))
        stopped = any(not decision.go_on for decision in self._decisions().values())
        last = 0
        for _ in chain([0], self._train(pool, pauses) if pool and not stopped else []):
            for step, means in self._means(last, stopped).items():
                if (done := step == config.train.steps) and self.open_runs():
                    break
                result = means | {SCORE: means[self.schedule.metric], "step": step}
                result |= {"done": done, "finished": done}  # Tune also calls a stopped one done.
                if rate := means.get("speed/steps_per_second"):
                    # Not the time spent waiting for a worker, nor that of a replay.
                    result["time_this_iter_s"] = (step - last) / rate
                yield result | ({RUNG_TIME: rungs[step]} if step in rungs else {})
                last = step
        self.raise_failure()

    def _means(self, after: int, stopped: bool) -> dict[int, dict[str, float]]:
        """By the step of each evaluation that all seeds have, but those added since a stop."""
        metric = self.schedule.metric
        curves = [
            {r.step: r.metrics for r in run.records() if metric in r.metrics} for run in self.runs
        ]
        curves = [curve for curve in curves if curve or not stopped] or [{}]
        return {
            step: {
                key: statistics.fmean(curve[step][key] for curve in curves)
                for key in curves[0][step]
                if all(key in curve[step] for curve in curves)
            }
            for step in curves[0]
            if step > after and all(step in curve for curve in curves)
        }

    def _train(self, pool: "WorkerPool", pauses: list[int]) -> Iterator[object]:
        """Yields whenever there may be a new mean."""
        for until in [*pauses, None]:
            behind = [run for run in self.open_runs() if not until or run.saved_step() < until]
            tasks = [self._advance(pool, run, until) for run in behind]
            with ThreadPoolExecutor(len(self.runs)) as threads:
                others = [threads.submit(list, task) for task in tasks[:-1]]
                yield from chain(*tasks[-1:])
            for other in others:
                other.result()
            if until:
                self.raise_failure(for_all=True)
            yield until

    def _advance(self, pool: "WorkerPool", run: RunDirectory, until: int | None) -> Iterator[int]:
        forks = self.schedule.forks.get(run.path.name, {})
        shared = {s: RunDirectory(forks[s]) for s in sorted(forks) if not until or s <= until}
        for step, prefix in reversed(shared.items()):
            if run.saved_step() < step == prefix.saved_step():
                run.adopt_checkpoint(prefix)
        # A failure is in its error.txt, and the other seeds go on.
        with suppress(TrainingError):
            for step, prefix in shared.items():
                if run.saved_step() < step and not prefix.saved_step():
                    yield from pool.follow(TrainingTask(run, step, evaluated=step == until))
                    prefix.adopt_checkpoint(run)
                    yield step
            if run.saved_step() != until:
                yield from pool.follow(TrainingTask(run, until, evaluated=True))

    def raise_failure(self, for_all: bool = False) -> None:
        if failed := next((run for run in self.runs if run.error.exists()), None):
            if for_all:  # The mean of the seeds that survive would flatter the setting.
                self.fail(f"It was given up, as {failed.path.name} failed.")
            raise TrainingError(f"{failed.path.name} failed: {failed.error.read_bytes().decode()}")

    def fail(self, reason: str) -> None:
        for run in self.open_runs():
            if not run.error.exists():
                with suppress(OSError):  # The failure may be a full disk.
                    write_text(run.error, reason)
