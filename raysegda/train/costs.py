"""What a run spends beside its steps, measured on a sample of its frames."""

import random
import tempfile
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raysegda.config.experiment import Experiment
from raysegda.config.parts import uses_target
from raysegda.data.metrics import confusion_matrix
from raysegda.data.plan import SamplePlan
from raysegda.parts.base import evaluating
from raysegda.runs.directory import RunDirectory
from raysegda.train.checkpoint import Due, save_checkpoint
from raysegda.train.label_free import label_free_metrics
from raysegda.train.probe import Probe, timed

MAX_SAMPLE, SAMPLE_SECONDS = 8, 1.5


@dataclass(frozen=True)
class Costs:
    """In seconds, for all the frames."""

    reading: float  # each for the first time, with a frozen encoder's pass unless it is cached
    survey: float  # a look at the target before a phase, such as TCR's
    evaluation: float
    first_evaluation: float  # what it adds by filling the cache
    checkpoint: float


def measure_costs(probe: Probe, experiment: Experiment) -> Costs:
    """`probe` has taken steps, and is of the shortened `experiment`."""
    config, learner, device = experiment.config, probe.learner, probe.device
    plan = SamplePlan(config, experiment.fingerprints, experiment.classes)
    tokens = replace(learner.context, plan=plan).tokens
    reading = 0.0
    for role, frames in {"source": plan.source, "target": plan.target}.items():
        if frames:
            trained_on = role == "source" or uses_target(config)
            rows = range(len(frames)) if trained_on else frames.scored_rows()
            read = tokens[role].of_frame if tokens else frames.image
            reading += _over(rows, read, device)[0]
    with tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
        save = partial(save_checkpoint, learner, Due(0, {}, False), RunDirectory(Path(folder)))
        checkpoint = timed(save, device)
    with evaluating(learner):
        cold, warm = (sum(pair) for pair in zip(*_evaluations(probe, plan), strict=True))
    return Costs(reading, _survey(probe, plan), warm, max(cold - warm, 0), checkpoint)


def _over(
    rows: Sequence[int], work: Callable[[int], object], device: torch.device
) -> tuple[float, float]:
    """Its time for all `rows`, at first and again. At random, as earlier samples are now cached."""
    sample, first = random.sample(rows, min(len(rows), MAX_SAMPLE)), list[float]()
    while len(first) < len(sample) and (len(first) < 2 or sum(first) < SAMPLE_SECONDS):
        first.append(timed(partial(work, sample[len(first)]), device))
    again = [timed(partial(work, row), device) for row in sample[: len(first)]]
    return sum(first) * len(rows) / len(first), sum(again) * len(rows) / len(again)


def _evaluations(probe: Probe, plan: SamplePlan) -> list[tuple[float, float]]:
    model, found = probe.learner.model(), [(0.0, 0.0)]
    model.min_threads = 1
    if val := plan.dataset("val"):

        def score(row: int) -> None:
            confusion_matrix(val.label(row), model.segment(val.image(row)), len(model.classes))

        found.append(_over(range(len(val)), score, probe.device))
    if plan.target:
        # A frozen encoder's pass over the frames themselves is counted as reading.
        rows = random.sample(scored := plan.target.scored_rows(), min(len(scored), 2))
        target, source = plan.target, probe.learner.context.plan.source

        def score_without_labels(row: int) -> None:
            one = copy(plan)
            one.source, one.target = source and _scoring_only(source, 0), _scoring_only(target, row)
            label_free_metrics(model, one)

        for row in rows if model.tokens_of else []:
            model.logits(plan.target.image(row))
        cold, warm = _over(rows, score_without_labels, probe.device)
        found.append((cold * len(scored) / len(rows), warm * len(scored) / len(rows)))
    return found


def _scoring_only(frames: Any, row: int) -> Any:
    one = copy(frames)
    one.scored_rows = lambda: [row]
    return one


def _survey(probe: Probe, plan: SamplePlan) -> float:
    few, config = probe.learner.context.plan.target, probe.config
    if not (few and plan.target):
        return 0
    frames = len(plan.target) if config.tcr.keep else len(plan.target.scored_rows())
    seconds = timed(partial(probe.learner.begin_phase, config.source_steps), probe.device)
    return seconds * frames / len(few)
