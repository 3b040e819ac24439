"""The training loop of one worker: steps, logs, evaluations and checkpoints."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from raysegda import distributed
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.plan import Batch, SamplePlan
from raysegda.engine.acceleration import uncompiled
from raysegda.engine.checkpoint import prune_checkpoints, restore_checkpoint, save_checkpoint
from raysegda.engine.evaluation import Scores, evaluate
from raysegda.engine.learner import Learner
from raysegda.engine.meter import Meter
from raysegda.engine.optimiser import learning_rate
from raysegda.engine.pace import Pace
from raysegda.engine.pictures import save_panel, save_predictions
from raysegda.engine.run_directory import Record, RunDirectory
from raysegda.engine.transfer import overlapped
from raysegda.models.weights import weights_sha256

# (config, steps, this worker's groups, the target images' weights) -> a batch per step
Stream = Callable[[Config, range, Sequence[int], list[float] | None], Iterator[Batch]]


class Judge(Protocol):
    """May stop a run at certain steps. Every worker asks, and must get the same answer."""

    steps: Sequence[int]

    def may_go_on(self, step: int, miou: float) -> bool: ...


def read_in_process(
    config: Config, steps: range, groups: Sequence[int], target_weights: list[float] | None = None
) -> Iterator[Batch]:
    plan = SamplePlan(config, target_weights)
    return (plan.batch(step, groups) for step in steps)


class Loop:
    def __init__(
        self,
        run: RunDirectory,
        device: torch.device,
        stream: Stream = read_in_process,
        judge: Judge | None = None,
    ) -> None:
        experiment = run.experiment()
        self.run, self.stream, self.judge = run, stream, judge
        self.config = experiment.config
        self.learner = Learner(self.config, experiment.classes, device)
        self.meter = Meter(experiment.classes)
        self.pace = Pace(device)
        self.val = Dataset(self.config.data.val) if self.config.data.val else None
        self.scores: Scores | None = None
        self.writes = distributed.rank() == 0

    def train(self) -> None:
        """Continue from the newest checkpoint until the run is finished or stopped."""
        start = restore_checkpoint(self.learner, self.run.checkpoints)
        if self.writes:
            self.run.rewind(start)
            self.run.note_progress(start, None)
        for step, batch in self._batches(start):
            self.meter.add(step, self.learner.step(step, batch))
            if self.pace.tick() and self.writes:
                self.run.note_progress(step + 1, self.pace.rate)
            if not self._after(step + 1):
                break
        else:
            with uncompiled(self.config):
                self._finish()
        if self.writes:
            prune_checkpoints(self.run.checkpoints, keep=1)

    def _batches(self, step: int) -> Iterator[tuple[int, Batch]]:
        """No batch is read ahead across a phase, so prefetching cannot change what is drawn."""
        while step < self.config.train.steps:
            steps, weights = self.learner.begin_phase(step)
            batches = self.stream(self.config, steps, self.learner.groups, weights)
            ready = self.pace.awaited(overlapped(batches, self.learner.device))
            yield from zip(steps, ready, strict=True)
            step = steps.stop

    def _after(self, done: int) -> bool:
        """Do what is due after `done` steps. False stops the run."""
        train = self.config.train
        last = done == train.steps
        judged = self.judge is not None and done in self.judge.steps
        evaluated = last or judged or done % train.evaluate_every == 0
        saved = last or done % train.checkpoint_every == 0
        if not (evaluated or saved or done % train.log_every == 0):
            return True
        metrics = self.meter.flush() | {"lr": learning_rate(self.config, done - 1)}
        if evaluated or saved:
            distributed.synchronise_norms(self.learner)
        if evaluated:
            with self.pace.spending("evaluation"), uncompiled(self.config):
                metrics |= self._evaluate(done)
        if self.writes:
            self.run.append(Record(done, time.time(), metrics | self.pace.metrics()))
        # Before the checkpoint, so that a resumed run cannot slip past a rung unjudged.
        if judged and self.judge and not self.judge.may_go_on(done, metrics["val/miou"]):
            return False
        if saved and self.writes:
            with self.pace.spending("saving"):
                save_checkpoint(self.learner, done, self.run.checkpoints)
                prune_checkpoints(self.run.checkpoints, keep=2)
        return True

    def _evaluate(self, done: int) -> dict[str, float]:
        if self.writes and self.config.teacher.enabled and self.learner.last_group:
            save_panel(self.run.panels / f"step-{done:09d}.png", self.learner.last_group)
        if self.val is None:
            return {}
        model = self.learner.model()
        if done < self.config.train.steps:
            # Only the final score must match `predict` to the pixel, and the CPU may be full.
            model.min_threads = 1
        self.scores = evaluate(model, self.val)
        per_class = {f"val/iou/{name}": v for name, v in self.scores.iou.items() if v is not None}
        means = self.scores.subsets if self.config.data.unscored else {}
        means = means | {name: scores.miou for name, scores in self.scores.conditions.items()}
        return (
            {"val/miou": self.scores.miou}
            | per_class
            | {f"val/miou_{name}": value for name, value in means.items()}
        )

    def _finish(self) -> None:
        model = self.learner.model()
        # A run resumed from its final checkpoint has not evaluated yet.
        scores = self.scores or (evaluate(model, self.val) if self.val else None)
        if not self.writes:
            return
        model.save(self.run.model, self.config.model.frozen_norm, self.run.mlflow_run_id())
        if self.val:
            save_predictions(self.run.predictions, model, self.val)
        miou, iou = (scores.miou, scores.iou) if scores else (None, None)
        self.run.finish(
            self.config.train.steps, miou, iou, weights_sha256(model.network.state_dict())
        )
