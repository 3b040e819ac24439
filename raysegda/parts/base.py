"""What a part sees and where it may act."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.config.schema import Config
from raysegda.config.types import Section
from raysegda.data.plan import SamplePlan
from raysegda.data.seeding import generator
from raysegda.models.copying import sent
from raysegda.models.heads import Output
from raysegda.models.layers import resize
from raysegda.models.precision import autocast
from raysegda.models.segmenter import Segmenter
from raysegda.models.tokenised import TokenCache, TokenSegmenter
from raysegda.models.trained import TrainedModel
from raysegda.parts.tokens import FrameTokens

Values = dict[str, Tensor]  # losses or diagnostics, by name


@dataclass(frozen=True)
class Context:
    """What a part is built from. The student and the other parts are not its to save or train."""

    config: Config
    classes: list[str]
    student: Segmenter
    dtype: torch.dtype
    plan: SamplePlan  # for frames other than the step's own
    parts: nn.ModuleDict = field(default_factory=nn.ModuleDict)
    trained_on: dict[str, str] = field(default_factory=dict)  # as in StoredModel

    @cached_property
    def token_cache(self) -> TokenCache | None:
        """None unless the encoder is frozen."""
        frozen = self.config.model.frozen_encoder
        return TokenCache(cast(TokenSegmenter, self.student), self.dtype) if frozen else None

    @cached_property
    def tokens(self) -> dict[str, FrameTokens]:
        """Of the source and the target. Empty unless the encoder is frozen."""
        cache, roles = self.token_cache, {"source": self.plan.source, "target": self.plan.target}
        return {role: FrameTokens(cache, f) for role, f in roles.items() if cache and f}

    def crop_tokens(self, role: str, picks: np.ndarray) -> Tensor | None:
        size = self.config.data.crop if role == "source" else self.config.data.teacher_crop
        return self.tokens[role].of_crops(picks.tolist(), size) if self.tokens else None

    def autocast(self) -> AbstractContextManager[None]:
        return autocast(self.student.mean.device, self.dtype)

    def as_model(self, network: Segmenter) -> TrainedModel:
        """The student or the teacher, ready for whole images."""
        config = self.config
        window = config.data.crop if config.model.hrda else network.fixed_size
        use = config.data.target_size, window, config.data.unscored, config.train.precision
        return TrainedModel(
            network,
            config.model,
            self.classes,
            *use,
            trained_on=self.trained_on,
            tokens_of=self.token_cache,
            intake=self.plan.intake,
        )

    def teacher(self) -> Segmenter:
        return cast(Segmenter, self.parts["teacher"].network)


@dataclass(frozen=True)
class Phase:
    """The steps before `end` draw target images in one way, and are read ahead together."""

    end: int
    target_weights: list[float] | None = None


@dataclass
class View:
    """One batch that the student learns from."""

    name: str
    images: Tensor  # N×C×H×W: RGB in [0, 1], then any further bands
    labels: Tensor  # N×H×W int64, 255 where ignored
    weights: Tensor  # N×H×W
    # A frozen encoder's, N×C×h×w. Without them it runs on `images`, which is far slower.
    tokens: Tensor | None = None

    def reordered(self, order: Tensor) -> "View":
        tokens = None if self.tokens is None else self.tokens[order]
        return View(self.name, self.images[order], self.labels[order], self.weights[order], tokens)


@dataclass
class Group:
    """The crops over which batch-coupled maths is defined, and what the step has made of them.

    Fields without a default exist from the stage that sets them.
    """

    config: Config
    step: int
    index: int
    source: View = field(init=False)
    source_output: Output = field(init=False)  # the student's, detached

    # The target as the teacher sees it.
    target: Tensor = field(init=False)
    target_region: Tensor = field(init=False)  # padding, margin or inner
    target_pick: np.ndarray = field(init=False)
    target_tokens: Tensor | None = None
    class_bias: Tensor | None = None  # added to the teacher's logits
    teacher_output: Output = field(init=False)

    # The target in the student's geometry, which differs only under the strong view's `grid`.
    grid: Tensor | None = None
    crop: Tensor = field(init=False)
    crop_tokens: Tensor | None = None
    valid: Tensor = field(init=False)  # not padding
    usable: Tensor = field(init=False)  # neither padding nor margin
    probabilities: Tensor = field(init=False)  # the teacher's
    confidence: Tensor = field(init=False)
    teacher_labels: Tensor = field(init=False)
    class_scores: Tensor = field(init=False)  # DT-ST's ACS
    pseudo: View = field(init=False)  # the labels and weights to learn from
    noisy: Tensor | None = None  # pseudo-labels that PRN distrusts
    pasted: Tensor = field(init=False)  # pixels of the mixed view that are not the crop's

    diagnostics: Values = field(default_factory=dict)

    @property
    def age(self) -> int:
        """The steps of self-training before this one. Negative until it begins."""
        return self.step - self.config.source_steps

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.config.seed, self.step, self.index, purpose)

    def seed_torch(self, purpose: str) -> None:
        """Fix the draws of dropout, drop path and HRDA's window."""
        seed_torch(self.rng(purpose))

    def to_crop(self, maps: Tensor) -> Tensor:
        """Bring maps computed on `target` to the pixels that the student sees."""
        corners = self.config.model.align_corners
        if self.grid is None:
            return resize(maps, self.target.shape[-2:], corners)
        grid = self.grid
        if corners:
            sides = on_device(np.array(self.target.shape[:1:-1]), grid)
            grid = grid * sides / (sides - 1)
        return F.grid_sample(maps.contiguous(), grid, padding_mode="border", align_corners=corners)


def seed_torch(rng: np.random.Generator) -> None:
    seed = int(rng.integers(2**63))
    # torch.manual_seed would also queue a call for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def on_device(values: np.ndarray, like: Tensor) -> Tensor:
    """Draws are made on the host, so they are the same on every device."""
    return sent(values.astype(np.float32), like.device)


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
    into every checkpoint. `label`, `mix` and `views` wait for `teacher.start`.
    """

    # A plugged-in part declares its settings in a subclass, and finds them in `options`.
    Options: type[Section] = Section

    def __init__(self, context: Context, options: Section | None = None) -> None:
        super().__init__()
        self.context, self.config, self.options = context, context.config, options

    def begin_phase(self, step: int) -> Phase | None:
        """Look at the whole target, before the first step and wherever a phase ends."""
        return None

    def prepare(self, group: Group) -> None:
        """Change the group's images before any network sees them."""

    def restyle(self, group: Group, view: View) -> View:
        """Change the source view for the student's pass alone."""
        return view

    def losses(self, group: Group, view: View, output: Output) -> Values:
        """Further weighted losses on a student pass: the source's first, later the others'."""
        return {}

    def label(self, group: Group) -> Values:
        """Set or improve `group.pseudo`. Return the losses of the part's own networks."""
        return {}

    def mix(self, group: Group, view: View) -> View:
        """Augment the target view."""
        return view

    def views(self, group: Group) -> list[View]:
        """Further batches for the student to learn from."""
        return []

    def after_step(self, step: int) -> Values:
        """Act on the updated student. Return diagnostics, the same on every worker."""
        return {}

    def while_waiting(self, step: int) -> None:
        """In place of the other hooks, for a built-in part that waits for `teacher.start`."""

    def fixed_networks(self) -> list[nn.Module]:
        """Networks that it runs at each step and does not save. `train.compile` covers them."""
        return []
