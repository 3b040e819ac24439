"""A few steps of a run on a few of its frames: what they cost, and which losses they give."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings, as_settings, build
from raysegda.config.schema import Config
from raysegda.parts.base import Values
from raysegda.train.learner import Learner
from raysegda.train.transfer import overlapped

Losses = list[dict[str, float]]  # by step

FRAMES = 4
# Compiling, recording and the optimiser's state are done with by then.
WARM_STEPS = 3
# Enough for DTU to rescore as it does in a run. The batches are used in turn.
MAX_STEPS, BATCHES = 60, 6
LONG_STEP_SECONDS = 2  # After one such step on a CPU, there is nothing left to warm up.


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    step: float
    source_step: float  # before self-training begins
    loading: float  # of one core, for a step's crops
    warming: float  # what the first steps take beyond that, such as compiling


def timed(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def shortened(experiment: Experiment, changes: Settings | None = None) -> Experiment:
    """One worker's share of the batch, drawn from a few frames."""
    config = experiment.config
    settings = as_settings(config) | {
        "data.source_images": min(config.data.source_images or FRAMES, FRAMES),
        "data.target_images": min(config.data.target_images or FRAMES, FRAMES),
        "rare_class.min_pixels": 0,
        "train.workers": 1,
        "train.groups": math.ceil(config.train.groups / config.train.workers),
        # Room in each phase for a warm-up and the steps after it.
        "train.steps": 10 * MAX_STEPS,
        "optim.warmup": 0.01,
        "teacher.start": 0.5 if config.source_steps else 0,
    }
    return replace(experiment, config=build(Config, settings | (changes or {})))


class Probe:
    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self.config, self.device = experiment.config, device
        self.learner = Learner(self.config, experiment.classes, device, experiment.fingerprints)
        self.losses: Losses = []  # of the first steps of `pace`

    def pace(self, seconds: float) -> Pace:
        """Steps for about this long, and at least once after warming up."""
        start = self.config.source_steps
        # First, so that its losses do not depend on how many steps there was time for.
        late, self.losses = self._pace_from(start, seconds)
        if not start:
            return late
        early, _ = self._pace_from(0, seconds / 3)
        return replace(late, source_step=early.step, warming=early.warming + late.warming)

    def first_losses(self, count: int) -> Losses:
        """Those of self-training, and the length of the gradient."""
        steps, _ = self._steps(self.config.source_steps)
        return [self._read(next(steps)) for _ in range(count)]

    def _pace_from(self, start: int, seconds: float) -> tuple[Pace, Losses]:
        steps, loading = self._steps(start)
        warm: list[float] = []
        losses: Losses = []
        while len(warm) < WARM_STEPS:
            warm.append(timed(lambda: losses.append(self._read(next(steps))), self.device))
            eager_on_cpu = self.device.type == "cpu" and not self.config.train.compile
            if eager_on_cpu and warm[0] > LONG_STEP_SECONDS:
                break
        count = min(max(int(seconds / warm[-1]), 1), MAX_STEPS - WARM_STEPS)
        step = timed(lambda: [next(steps) for _ in range(count)], self.device) / count
        return Pace(step, step, loading, max(sum(warm) - len(warm) * step, 0)), losses

    def _steps(self, start: int) -> tuple[Iterator[Values], float]:
        """From the end of the phase's warm-up, when every part acts. Also `Pace.loading`."""
        learner, first = self.learner, start + self.config.warmup_steps
        _, plan = learner.begin_phase(start)
        read = partial(plan.batch, groups=learner.groups)
        batches = [read(first + number) for number in range(BATCHES)]
        loading = timed(lambda: [read(first + n) for n in range(BATCHES)], torch.device("cpu"))
        coming = overlapped((batches[n % BATCHES] for n in range(MAX_STEPS)), self.device)
        return (learner.step(*each) for each in enumerate(coming, first)), loading / BATCHES

    def _read(self, values: Values) -> dict[str, float]:
        found = {name: float(value) for name, value in values.items() if name.startswith("loss/")}
        # Scaled gradients overflow by design, until the scale has settled.
        if not self.learner.scaler.is_enabled():
            gradients = [p.grad for p in self.learner.parameters() if p.grad is not None]
            found["gradient"] = float(torch.stack([g.norm() for g in gradients]).norm())
        return found
