"""From what a probe measured to the time of a whole run or sweep."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from raysegda.config.schema import Config
from raysegda.runtime.capacity import Slots
from raysegda.runtime.worker import GPU_READERS
from raysegda.train.measuring import Measurement

# Not probed: Tune's start with the report at the end, and handing each trial over.
SWEEP_SECONDS, TRIAL_SECONDS = 6, 1

Parts = dict[str, float]  # seconds, by what they are spent on


def trial_parts(config: Config, found: Measurement, slots: Slots) -> Parts:
    """Of one trial, with its frames in the cache."""
    train, pace, costs = config.train, found.pace, found.costs
    early, late = config.source_steps, train.steps - config.source_steps
    steps, loading = early * pace.source_step + late * pace.step, train.steps * pace.loading
    if slots.gpus:  # The readers work meanwhile.
        loading = max(loading / min(GPU_READERS, slots.threads) - steps, 0)
    else:
        loading /= slots.threads
    evaluations = math.ceil(train.steps / train.evaluate_every) + (not config.source.enabled)
    # The probe's survey was a first one, which for TCR reads every frame twice.
    twice = config.tcr.rank != "entropy"
    surveys = (
        1 + (math.ceil(late / config.tcr.interval) - 1) / (1 + twice) if config.tcr.keep else 1
    )
    return {
        "steps": steps + pace.warming,
        "loading": loading,
        "scoring": (evaluations * costs.evaluation + surveys * costs.survey) / train.workers,
        # The model is written at the end, and hashed.
        "saving": (math.ceil(train.steps / train.checkpoint_every) + 2) * costs.checkpoint,
        "starting": found.setup,
    }


def total_parts(
    groups: Sequence[tuple[Config, int, Measurement]], slots: Slots, sharing: int, start_up: float
) -> Parts:
    """`groups` have a number of trials each. `sharing` workers of a node fill its cache."""
    trials = [trial_parts(c, found, slots) for c, count, found in groups for _ in range(count)]
    if len(trials) > 1:
        trials = [parts | {"starting": parts["starting"] + TRIAL_SECONDS} for parts in trials]
        start_up += SWEEP_SECONDS
    ends = [0.0] * slots.trials
    for parts in trials:
        heapq.heapreplace(ends, ends[0] + sum(parts.values()))
    work: Counter[str] = sum(map(Counter, trials), Counter())
    total = {name: seconds * max(ends) / work.total() for name, seconds in work.items()}
    # Trials on the same frames and encoder share it.
    filling = {
        _frames_of(c): f.costs.reading + f.costs.first_evaluation for c, _, f in groups[::-1]
    }
    total["starting"] += start_up
    return total | {"filling the cache": sum(filling.values()) / sharing}


def _frames_of(config: Config) -> str:
    data, model = config.data, config.model
    encoder = (model.encoder, model.token_size) if model.frozen_encoder else None
    return repr((data.target, data.target_size, encoder))
