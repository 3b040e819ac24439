"""What a part sees and where it may act."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from raysegda.config.schema import Config
from raysegda.models.layers import resize
from raysegda.models.segmenter import Output, Segmenter
from raysegda.seeding import generator

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Context:
    """What a part is built from. The student is not the part's to save or optimise."""

    config: Config
    classes: list[str]
    student: Segmenter


@dataclass
class View:
    """One batch that the student learns from."""

    name: str
    images: Tensor  # N×3×H×W, RGB in [0, 1]
    labels: Tensor  # N×H×W int64, 255 where ignored
    weights: Tensor  # N×H×W


@dataclass
class Group:
    """The crops over which batch-coupled maths is defined, and what the step has made of them.

    Fields without a default exist from the stage that sets them.
    """

    seed: int
    step: int
    index: int
    source: View = field(init=False)
    source_output: Output = field(init=False)  # the student's, detached
    target: Tensor = field(init=False)  # unaugmented images
    target_valid: Tensor = field(init=False)  # false on padding
    teacher_output: Output = field(init=False)
    teacher_labels: Tensor = field(init=False)  # before any refinement
    pseudo: View = field(init=False)  # the target with the labels and weights to learn from
    noisy: Tensor | None = None  # pseudo-labels that PRN distrusts
    pasted: Tensor | None = None  # pixels of the mixed view that are not the target's
    diagnostics: dict[str, Tensor] = field(default_factory=dict)

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.seed, self.step, self.index, purpose)

    def seed_torch(self, purpose: str) -> None:
        """Fix the draws of dropout and drop path."""
        seed_torch(self.rng(purpose))

    def to_crop(self, maps: Tensor) -> Tensor:
        """Bring maps computed on `target` to the pixels that the student sees."""
        return resize(maps, self.target.shape[-2:])


def seed_torch(rng: np.random.Generator) -> None:
    seed = int(rng.integers(2**63))
    # torch.manual_seed would also queue a call for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def on_device(values: np.ndarray, like: Tensor) -> Tensor:
    """Draws are made on the host, so they are the same on every device."""
    return torch.from_numpy(values.astype(np.float32)).to(like.device, non_blocking=True)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(child, child.training) for child in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for child, training in modes:
            child.training = training


class Part(nn.Module):
    """A piece of a method. The step calls these hooks in the order they are listed.

    Parameters that require gradients are optimised at the head's rate, and `state_dict()` goes
    into every checkpoint.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.config = context.config

    def restyle(self, group: Group) -> None:
        """Change `group.source` before the student sees it."""

    def losses(self, group: Group, view: View, output: Output) -> Losses:
        """Further weighted losses on a student pass: the source's first, later the others'."""
        return {}

    def label(self, group: Group) -> Losses:
        """Set or improve `group.pseudo`. Return the losses of the part's own networks."""
        return {}

    def mix(self, group: Group, view: View) -> View:
        """Augment the target view."""
        return view

    def after_step(self, step: int) -> None:
        """Act on the updated student. Called once a step on every worker."""
