"""Averaging losses and diagnostics between log lines, without waiting on the device each step."""

from collections import defaultdict

import torch
from torch import Tensor

from raysegda.errors import TrainingError
from raysegda.models import distributed


class Meter:
    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self._steps: list[tuple[int, dict[str, Tensor]]] = []

    def add(self, step: int, values: dict[str, Tensor]) -> None:
        """A value is a scalar, or a vector with an entry per class."""
        self._steps.append((step, values))

    def flush(self) -> dict[str, float]:
        """The means since the last flush, over all workers. Raises on the first NaN or infinity."""
        steps, self._steps = self._steps, []
        names = [
            (step, label)
            for step, values in steps
            for name, value in values.items()
            for label in ([f"{name}/{c}" for c in self.classes] if value.ndim else [name])
        ]
        flat = torch.cat([v.float().reshape(-1) for _, values in steps for v in values.values()])
        numbers = distributed.all_reduce(flat).cpu()
        if not numbers.isfinite().all():
            first = int((~numbers.isfinite()).nonzero()[0])
            step, name = names[first]
            raise TrainingError(
                f"{name} became {numbers[first]} at step {step + 1}. The last good checkpoint is "
                "kept. Lower optim.lr or that loss's weight, or try train.precision=fp32."
            )
        series = defaultdict(list)
        for (_, name), number in zip(names, numbers.tolist(), strict=True):
            series[name].append(number)
        return {name: sum(values) / len(values) for name, values in series.items()}
