"""ASHA with a cooperative stop.

When Tune kills a trial, the trial's Ray Train workers leak their placement group and the next
trial waits for ever. So the scheduler never tells Tune to stop: it writes its verdict into the
trial's directory, where the workers wait for it and then return by themselves.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raysegda.engine.run_directory import RunDirectory, Verdict
from raysegda.sweep.spec import Asha

NO_CONTROLLER: Any = None  # ASHA never uses the one it is handed


class CooperativeAsha(ASHAScheduler):
    """Time is counted in rungs, so trials of different lengths compare at equal shares."""

    def __init__(self, settings: Asha, runs: Mapping[str, RunDirectory]) -> None:
        self.reduction = settings.reduction
        super().__init__(
            time_attr="rung_time",
            metric="miou",
            mode="max",
            max_t=settings.reduction**settings.rungs,
            reduction_factor=settings.reduction,
        )
        self.runs = runs
        # A resumed sweep gets its rungs back from the verdicts on disk.
        for name, run in runs.items():
            super().on_trial_add(NO_CONTROLLER, _stand_in(name))
            for rung, verdict in enumerate(run.verdicts().values()):
                self._judge(name, rung, verdict.miou)

    def _judge(self, name: str, rung: int, miou: float) -> bool:
        result = {"rung_time": self.reduction**rung, "miou": miou}
        return super().on_trial_result(NO_CONTROLLER, _stand_in(name), result) != self.STOP

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "rung" in result:
            name, miou = trial.config["name"], result["miou"]
            verdict = Verdict(result["step"], miou, self._judge(name, result["rung"], miou))
            self.runs[name].add_verdict(verdict)
        return self.CONTINUE


def _stand_in(name: str) -> Any:
    """ASHA knows a trial by its id. Ours is the name, which a resumed sweep keeps."""
    return SimpleNamespace(trial_id=name)
