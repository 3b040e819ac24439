"""The training loop of one worker: steps, logs, evaluations and checkpoints."""

import json
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from raysegda.data.metrics import Scores
from raysegda.data.plan import Batch, SamplePlan
from raysegda.data.tallies import tally
from raysegda.models import distributed
from raysegda.models.tuning import plain_weights
from raysegda.models.weights import weights_sha256
from raysegda.runs.directory import Record, RunDirectory
from raysegda.storage.files import write_text
from raysegda.train.checkpoint import Due, restore_checkpoint, save_checkpoint
from raysegda.train.evaluation import evaluate
from raysegda.train.label_free import label_free_metrics
from raysegda.train.learner import Learner
from raysegda.train.meter import Meter
from raysegda.train.optimiser import learning_rate
from raysegda.train.pictures import save_panel, save_predictions
from raysegda.train.throughput import Throughput
from raysegda.train.transfer import overlapped

# (the plan, steps, this worker's groups) -> a batch per step
Stream = Callable[[SamplePlan, range, Sequence[int]], Iterator[Batch]]


def read_in_process(plan: SamplePlan, steps: range, groups: Sequence[int]) -> Iterator[Batch]:
    return (plan.batch(step, groups) for step in steps)


class Loop:
    def __init__(
        self, run: RunDirectory, device: torch.device, stream: Stream = read_in_process
    ) -> None:
        experiment = run.experiment()
        self.run, self.stream = run, stream
        self.config = experiment.config
        self.learner = Learner(self.config, experiment.classes, device, experiment.fingerprints)
        self.meter = Meter(experiment.classes)
        self.throughput = Throughput(device)
        self.val = self.learner.context.plan.dataset("val")
        self.scores: Scores | None = None
        self.writes = distributed.rank() == 0

    def train(
        self,
        until: int | None = None,
        evaluated: bool = False,
        proceed: Callable[[int], bool] = lambda step: True,
    ) -> None:
        """Continue from the newest checkpoint to the end, or save and pause after `until` steps.

        After each evaluation on the way, every worker asks `proceed` whether to go on.
        """
        end = self.config.train.steps
        until = end if until is None else until
        # A source-free run is scored before its first step too, to show what the steps add.
        source_free = bool(self.config.model.init) and not self.config.source.enabled
        first = Due(0, {"lr": 0.0}, evaluated=source_free)
        due = restore_checkpoint(self.learner, self.run) or first
        start, recorded = due.step, {record.step for record in self.run.records()}
        # Every worker has chosen its checkpoint before a damaged one is removed.
        distributed.gather([start])
        if self.writes:
            self.run.rewind(start)
            self.run.note_progress(start, None)
        if start not in recorded and (start or due.evaluated):
            self._record(due)
            if due.evaluated and 0 < start < until and not proceed(start):
                return
        for step, batch in self._batches(start, until):
            self.meter.add(step, self.learner.step(step, batch))
            if self.throughput.tick() and self.writes:
                with self.throughput.spending("saving"):
                    self.run.note_progress(step + 1, self.throughput.rate)
            pausing = step + 1 == until
            self._after(step + 1, pausing, pausing and (evaluated or until == end))
            was_evaluated = not pausing and (step + 1) % self.config.train.evaluate_every == 0
            if was_evaluated and not proceed(step + 1):
                return
        if until == end:
            self._finish()

    def _batches(self, step: int, until: int) -> Iterator[tuple[int, Batch]]:
        """No batch is read ahead across a phase, so prefetching cannot change what is drawn."""
        while step < until:
            steps, plan = self.learner.begin_phase(step)
            steps = steps[: until - step]
            batches = self.stream(plan, steps, self.learner.groups)
            ready = self.throughput.awaited(overlapped(batches, self.learner.device))
            yield from zip(steps, ready, strict=True)
            step = steps.stop

    def _after(self, done: int, saved: bool, evaluated: bool) -> None:
        """Do what is asked for, or due after `done` steps."""
        train = self.config.train
        evaluated |= done % train.evaluate_every == 0
        saved |= done % train.checkpoint_every == 0
        if not (evaluated or saved or done % train.log_every == 0):
            return
        metrics = self.meter.flush() | {"lr": learning_rate(self.config, done - 1)}
        if evaluated or saved:
            distributed.synchronise_norms(self.learner)
        # Before the evaluation, so that one which fails loses no steps.
        if saved and self.writes:
            with self.throughput.spending("saving"):
                save_checkpoint(self.learner, Due(done, metrics, evaluated), self.run)
                self.run.drop_checkpoints(keep=2)
        self._record(Due(done, metrics, evaluated))

    def _record(self, due: Due) -> None:
        metrics = due.metrics
        if due.evaluated:
            with self.throughput.spending("evaluation"):
                metrics = metrics | self._evaluate(due.step)
        if self.writes:
            with self.throughput.spending("saving"):
                self.run.append(Record(due.step, time.time(), metrics | self.throughput.metrics()))

    def _evaluate(self, done: int) -> dict[str, float]:
        if self.writes and self.learner.last_group and hasattr(self.learner.last_group, "pseudo"):
            save_panel(self.run.panels / f"step-{done:09d}.png", self.learner.last_group)
        model = self.learner.model()
        metrics, consistency = label_free_metrics(model, self.learner.context.plan)
        final, on_val = done == self.config.train.steps, []
        if self.val:
            # Only the final score must match `predict` to the pixel, and the CPU may be full.
            model.min_threads = model.min_threads if final else 1
            self.scores = evaluate(model, self.val, lambda *seen: on_val.append(tally(seen[-1])))
        tallies = {"consistency": consistency, "val": distributed.gather(on_val)}
        if final and self.writes:
            write_text(self.run.tallies, json.dumps(tallies))
        if self.scores is None:
            return metrics
        scores = self.scores
        means = {name: condition.miou for name, condition in scores.conditions.items()}
        means |= scores.subsets if self.config.data.unscored or means else {}
        metrics |= {f"val/miou_{name}": value for name, value in means.items()}
        metrics |= {f"val/iou/{name}": v for name, v in scores.iou.items() if v is not None}
        return metrics | {"val/miou": scores.miou, "val/dice": scores.main_dice}

    def _finish(self) -> None:
        model = self.learner.model()
        # A run resumed from its final checkpoint has not evaluated yet.
        scores = self.scores or (evaluate(model, self.val) if self.val else None)
        if not self.writes:
            return
        model.save(self.run.model, self.config.model.frozen_norm, self.run.mlflow_run_id())
        if self.val:
            save_predictions(self.run.predictions, model, self.val, labelled=True)
        elif target := self.learner.context.plan.target:
            save_predictions(self.run.predictions, model, target.dataset, labelled=False)
        self.run.drop_checkpoints(keep=1)
        miou, iou = (scores.miou, scores.iou) if scores else (None, None)
        self.run.finish(
            self.config.train.steps, miou, iou, weights_sha256(plain_weights(model.network))
        )
