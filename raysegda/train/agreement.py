"""Whether a device, or a compiler, gives the losses that the plain way does."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings
from raysegda.train.probe import Losses, Probe, shortened

aten = torch.ops.aten
CPU = torch.device("cpu")
STEPS = 3
# A CPU would take minutes for the papers' crops.
MAX_SIDE = 256
# bf16 keeps 8 bits, and rounding moves pixels across thresholds. A wrong kernel is far beyond this.
TOLERANCE = 0.1
SMALL_LOSS = 0.05  # of the total. One that is smaller is judged against this.


class HostDraws(TorchDispatchMode):
    """Dropout and noise are drawn on the CPU, and so are the same on every device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (aten.rand.default, aten.randn.default):
            return func(*args).to(kwargs.get("device"), kwargs.get("dtype"))
        if func is aten.bernoulli_.float:
            return args[0].copy_(torch.rand(args[0].shape) < (args[1] if args[1:] else 0.5))
        if func is aten.native_dropout.default and args[2]:
            kept = (torch.rand(args[0].shape) < 1 - args[1]).to(args[0].device)
            return args[0] * kept / (1 - args[1]), kept
        return func(*args, **kwargs)


def against_cpu(experiment: Experiment, device: torch.device) -> tuple[Losses, Losses]:
    """The first losses on `device`, and on the CPU in fp32, from the same weights and draws."""
    data = experiment.config.data
    small: Settings = {
        "data.crop": [min(side, MAX_SIDE) for side in data.crop],
        "data.teacher_crop": [min(side, MAX_SIDE) for side in data.teacher_crop],
        "rare_class.min_crop_pixels": 0,
        "train.groups": 1,
        "train.compile": False,
        "train.graphs": False,
    }
    exact = small | {"train.precision": "fp32"}
    return _drawn_on_host(experiment, small, device), _drawn_on_host(experiment, exact, CPU)


def _drawn_on_host(experiment: Experiment, changes: Settings, device: torch.device) -> Losses:
    probe = Probe(shortened(experiment, changes), device)
    with HostDraws():
        return probe.first_losses(STEPS)


def difference(found: Losses, expected: Losses) -> tuple[float, str]:
    """The largest relative one over the steps' means, and its name. Infinite for a NaN."""
    names, count = expected[0].keys() & found[0].keys(), min(len(found), len(expected))
    ours, theirs = (
        {name: sum(step[name] for step in steps[:count]) / count for name in names}
        for steps in (found, expected)
    )
    floor = SMALL_LOSS * sum(abs(v) for name, v in theirs.items() if name.startswith("loss/"))
    gaps = {n: abs(ours[n] - theirs[n]) / max(abs(theirs[n]), floor, 1e-6) for n in names}
    return max((gap if math.isfinite(gap) else math.inf, name) for name, gap in gaps.items())
