"""The workers' side of ASHA: report at a rung, and wait for the verdict."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import ray.train

from raysegda.engine.run_directory import RunDirectory

POLL_SECONDS = 0.05


@dataclass
class RungJudge:
    run: RunDirectory
    steps: Sequence[int]

    def may_go_on(self, step: int, miou: float) -> bool:
        # A resumed trial may pass a rung twice. The first verdict stands.
        if step not in self.run.verdicts():
            ray.train.report({"rung": self.steps.index(step), "step": step, "miou": miou})
        while (verdict := self.run.verdicts().get(step)) is None:
            time.sleep(POLL_SECONDS)
        return verdict.go_on
