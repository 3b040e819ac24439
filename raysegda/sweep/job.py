"""What one Tune trial does: a run, or under ASHA all the seeds of a setting, rung by rung."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raysegda.errors import TrainingError
from raysegda.runs.directory import OVER, Decision, RunDirectory
from raysegda.runtime.work_queue import TrainingTask
from raysegda.storage.files import write_text


@dataclass(frozen=True)
class Member:
    run: RunDirectory
    # By step, where the checkpoint that it shares with other runs is kept.
    prefixes: dict[int, Path]


@dataclass(frozen=True)
class Job:
    name: str
    members: list[Member]
    rungs: dict[int, int]  # the step of each rung at which it is judged
    metric: str

    @property
    def runs(self) -> list[RunDirectory]:
        return [member.run for member in self.members]

    @property
    def has_finished_seed(self) -> bool:
        return any(run.result() for run in self.runs)

    def open_members(self) -> list[Member]:
        return [member for member in self.members if member.run.progress().status not in OVER]

    def verdict(self, step: int) -> Decision | None:
        return next((v for run in self.runs if (v := run.decisions().get(step))), None)

    def record(self, verdict: Decision) -> None:
        for member in self.open_members():
            member.run.add_decision(verdict)

    def score(self, step: int) -> float | None:
        """The mean over the seeds."""
        if verdict := self.verdict(step):
            return verdict.score
        scores = [s for run in self.runs if (s := run.curve(self.metric).get(step)) is not None]
        return statistics.fmean(scores) if scores else None

    def carry_out(
        self, train: Callable[[TrainingTask], None], ask: Callable[[int, float], None]
    ) -> None:
        """`ask` returns once ASHA has recorded its verdict on a rung's score."""
        for rung, step in self.rungs.items():
            # A setting that has been through to the end is not stopped for a further seed.
            if self.verdict(step) is None and not self.has_finished_seed:
                self._reach_rung(train, step)
                ask(rung, self.score(step) or 0.0)
            if (verdict := self.verdict(step)) and not verdict.go_on:
                self.record(verdict)
                break
        for member in self.open_members():
            with suppress(TrainingError):  # Its error.txt says why, and the other seeds go on.
                _advance(member, train, None)
        self.drop_spent_checkpoints()

    def drop_spent_checkpoints(self) -> None:
        for run in self.runs:
            if run.progress().status in OVER:
                run.drop_checkpoints()

    def _reach_rung(self, train: Callable[[TrainingTask], None], step: int) -> None:
        for member in self.members:
            try:
                _advance(member, train, step)
            except TrainingError:
                # The mean of the seeds that survive would flatter the setting.
                for run in self.runs:
                    if not run.error.exists():
                        write_text(run.error, f"It was given up, as {member.run.path.name} failed.")
                raise


def _advance(member: Member, train: Callable[[TrainingTask], None], until: int | None) -> None:
    run = member.run
    for step, place in sorted(member.prefixes.items(), reverse=True):
        if step > run.saved_step() and RunDirectory(place).saved_step() == step:
            run.adopt_checkpoint(RunDirectory(place))
    for step, place in sorted(member.prefixes.items()):
        ahead = run.saved_step() < step and (until is None or step < until)
        if ahead and not RunDirectory(place).saved_step():
            train(TrainingTask(run, step))
            RunDirectory(place).adopt_checkpoint(run)
    train(TrainingTask(run, until, evaluated=True))
