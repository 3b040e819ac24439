"""Everything that a probe finds out about a run on one device. Needs a process of its own."""

import gc
import math
import os
import time
from dataclasses import dataclass

import cv2
import torch

from raysegda.config.experiment import Experiment
from raysegda.train.costs import Costs, measure_costs
from raysegda.train.probe import Losses, Pace, Probe, shortened
from raysegda.train.throughput import peak_bytes

# What each process takes of a card before its first tensor, and room for fragments.
CONTEXT_BYTES, HEADROOM = 600e6, 1.1
RAY_BYTES = 1e9  # a trial's reader and controller, and the batches that are read ahead


@dataclass(frozen=True)
class Measurement:
    setup: float  # seconds to build the networks
    pace: Pace
    costs: Costs
    losses: Losses
    peak_bytes: int
    needed_bytes: int
    available_bytes: int  # the card's, or the machine's memory

    @property
    def trials_that_fit(self) -> int:
        return self.available_bytes // self.needed_bytes


def measure(experiment: Experiment, on_gpu: bool, threads: int, seconds: float) -> Measurement:
    """`seconds` is how long to take steps for."""
    config, device = experiment.config, torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    torch.set_num_threads(config.train.threads or threads)
    cv2.setNumThreads(0)
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    probe = Probe(shortened(experiment), device)
    setup = time.perf_counter() - start
    pace = probe.pace(seconds)
    costs, peak = measure_costs(probe, experiment), peak_bytes(device)
    held = peak + (CONTEXT_BYTES if on_gpu else RAY_BYTES)
    if config.teacher.update == "dtu" and not config.model.frozen_encoder:
        crops = config.teacher.max_interval * probe.config.train.groups * config.data.batch
        held += 3 * crops * math.prod(config.data.teacher_crop)  # if it waits its longest
    whole = torch.cuda.mem_get_info(device)[1] if on_gpu else memory_bytes()
    return Measurement(setup, pace, costs, probe.losses, peak, int(HEADROOM * held), whole)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
