"""Where a worker's time and memory go."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

PREFIX = "speed/"
PROGRESS_SECONDS = 2.0


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        # Not just what tensors take: a CUDA graph holds on to its memory between replays.
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Throughput:
    """Counts from the end of the first step, whose start-up cost would distort it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps = device, -1
        self._first = self._shown = 0.0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def spending(self, purpose: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[purpose] += time.monotonic() - start

    def awaited[T](self, batches: Iterable[T]) -> Iterator[T]:
        coming = iter(batches)
        while True:
            with self.spending("data_wait"):
                batch = next(coming, None)
            if batch is None:
                return
            yield batch

    def tick(self) -> bool:
        """Count a step. True when the display is due an update."""
        now = time.monotonic()
        self.steps += 1
        if self.steps == 0:
            self._first = now
            self._seconds.clear()
        due = now - self._shown >= PROGRESS_SECONDS
        self._shown = now if due else self._shown
        return due

    @property
    def rate(self) -> float | None:
        return self.steps / (time.monotonic() - self._first) if self.steps > 0 else None

    def metrics(self) -> dict[str, float]:
        values = {"peak_memory_gb": peak_bytes(self.device) / 1e9}
        if rate := self.rate:
            values["steps_per_second"] = rate
            for purpose in ("data_wait", "saving", "evaluation"):
                values[f"{purpose}_share"] = self._seconds[purpose] * rate / self.steps
        return {PREFIX + name: value for name, value in values.items()}
