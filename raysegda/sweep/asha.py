"""ASHA on the mean of a setting's seeds, with its verdicts kept in the trials' directories."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raysegda.runs.directory import Decision
from raysegda.sweep.file import Asha
from raysegda.sweep.job import Job

NO_CONTROLLER: Any = None  # ASHA never uses the one it is handed


class RecordedAsha(ASHAScheduler):
    """Time is counted in rungs, so trials of different lengths compare at equal shares.

    Tune's own rungs would be lost with the driver. These are rebuilt from the `earlier` jobs.
    """

    def __init__(self, settings: Asha, earlier: Iterable[Job]) -> None:
        self.reduction = settings.reduction
        super().__init__(
            time_attr="rung_time",
            metric="score",
            mode="max",
            max_t=settings.reduction**settings.rungs,
            reduction_factor=settings.reduction,
        )
        for job in earlier:
            for rung, step in job.rungs.items():
                if (job.verdict(step) or job.has_finished_seed) and (
                    score := job.score(step)
                ) is not None:
                    self._judge(job.name, rung, score)

    def _judge(self, name: str, rung: int, score: float) -> bool:
        # ASHA knows a trial by its id. Ours is the name, which a resumed sweep keeps.
        trial: Any = SimpleNamespace(trial_id=name)
        super().on_trial_add(NO_CONTROLLER, trial)
        result = {"rung_time": self.reduction**rung, "score": score}
        return super().on_trial_result(NO_CONTROLLER, trial, result) != self.STOP

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """The trial reads its verdict and ends by itself, so that it can tidy up."""
        if "rung" in result:
            job, rung, score = trial.config["job"], result["rung"], result["score"]
            job.record(Decision(job.rungs[rung], score, self._judge(job.name, rung, score)))
        return self.CONTINUE
