"""What each part declares: when it acts, what it needs, and which keys it reads from when on.

Assembling a run, refusing a combination, reuse and forks all follow from this one table. It is
apart from the parts' code so that a mistake is reported without loading torch.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from raysegda.config.schema import Config
from raysegda.config.types import AUTO

Need = Literal["teacher", "source", "target"]


@dataclass(frozen=True)
class Declaration:
    # It acts if all of these hold. True stands for any value that is on, and False for any other.
    when: Mapping[str, object]
    reads: str = ""  # keys, and sections with their dot
    name: str = ""  # its key in checkpoints; empty for a branch of another part, or of the plan
    code: str = ""  # module:Class below raysegda.parts
    needs: tuple[Need, ...] = ()
    # For some keys, the steps of self-training after which the whole state is still the same for
    # any idler value.
    idle: Mapping[str, Callable[[Config], float]] = field(default_factory=dict)

    def obstacle(self, config: Config) -> str | None:
        """The first key of `when` that keeps it from acting. `auto` may turn out either way."""
        for key, wanted in self.when.items():
            value = attrgetter(key)(config)
            if value != AUTO and (bool(value) if isinstance(wanted, bool) else value) != wanted:
                return key
        return None

    @property
    def switch(self) -> str:
        return list(self.when)[-1]

    @property
    def self_trains(self) -> bool:
        """Such a part waits for `teacher.start`."""
        return "teacher.enabled" in self.when or "teacher" in self.needs

    def mentions(self, key: str) -> bool:
        return any(key == own or (own[-1] == "." and key.startswith(own)) for own in self._keys())

    def _keys(self) -> list[str]:
        return [*self.when, *self.reads.split(), *self.idle]


def _plain_mean_steps(config: Config) -> int:
    """The teacher is a plain mean of the students until its momentum caps that."""
    return math.floor(1 / max(1 - config.teacher.momentum, 1e-9)) - 2 - config.source_steps


TEACHER = {"teacher.enabled": True}
SOURCE = {"supervised": True}
# What changes the encoder's input or weights cannot act on tokens that were computed once.
LEARNING_ENCODER = {"model.frozen_encoder": False}
PAPER_PRN = {"prn.plus": False, "prn.enabled": True}
SHOWN_AS = {"supervised": "source.enabled", "model.frozen_encoder": "model.tune"}

# In the order in which they act.
PARTS = (
    Declaration(
        SOURCE,
        "data.source_images data.max_class_share data.oversample loss. source.scale",
    ),
    Declaration({"source.enabled": True}, "data.source_size data.source_weights"),
    Declaration({"data.labelled": True}, "data.labelled_share"),
    Declaration({"rare_class.enabled": True}, "rare_class.", needs=("source",)),
    Declaration({"model.head": "deeplabv2"}, "model.dilations"),
    Declaration({"model.head": "detail"}, "model.token_size model.detail_stride"),
    Declaration(LEARNING_ENCODER, "optim.layer_decay"),
    Declaration(
        LEARNING_ENCODER | {"source.strong_colour": True},
        *("", "source_colour", "source_colour:SourceColour"),
        needs=("source",),
    ),
    Declaration(
        SOURCE | LEARNING_ENCODER | {"source.greyscale": True},
        *("", "greyscale", "greyscale:Greyscale"),
    ),
    Declaration(
        LEARNING_ENCODER | {"fourier.enabled": True},
        "fourier.",
        *("fourier", "fourier:FourierAdaptation"),
        needs=("source", "target"),
    ),
    Declaration(
        LEARNING_ENCODER | {"dsu.probability": True}, "", "dsu", "dsu:Dsu", needs=("source",)
    ),
    Declaration(TEACHER, "teacher.is_result teacher.start teacher.flip", needs=("target",)),
    Declaration(TEACHER | {"pseudo.ignore_margins": True}, "pseudo.margins pseudo.margins_of"),
    Declaration(
        TEACHER | {"teacher.update": "ema"},
        *("", "teacher", "teacher:Teacher"),
        idle={"teacher.momentum": _plain_mean_steps},
    ),
    Declaration(
        {"teacher.update": "interval"},
        *("teacher.gamma", "teacher", "teacher:IntervalTeacher"),
        needs=("teacher",),
        idle={"teacher.interval": lambda c: c.teacher.interval - 1},
    ),
    Declaration(
        {"teacher.update": "dtu"},
        *("teacher.gamma teacher.score", "teacher", "dtu:DynamicTeacher"),
        needs=("teacher",),
        idle={"teacher.max_interval": lambda c: c.teacher.max_interval - 1},
    ),
    Declaration(
        {"teacher.update": "fixed"},
        *("loss.dice", "teacher", "fixed_teacher:FixedTeacher"),
        needs=("teacher",),
    ),
    Declaration(TEACHER | {"pseudo.floor": True}, "", "floor", "floor:ClassFloor"),
    *(
        Declaration(TEACHER | user, "pseudo.score_momentum", "class_scores", "adaptive:ClassScores")
        for user in ({"pseudo.rule": "adaptive"}, {"tcr.keep": True})
    ),
    Declaration(
        TEACHER | {"pseudo.rule": "confidence"},
        *("pseudo.threshold", "pseudo", "confidence:ConfidenceWeight"),
    ),
    Declaration(TEACHER | {"pseudo.rule": "adaptive"}, "", "pseudo", "adaptive:AdaptiveThreshold"),
    Declaration(
        PAPER_PRN,
        *("prn.band prn.revision", "prn", "prn:Prn"),
        needs=("teacher", "source"),
        idle=dict.fromkeys(
            ["prn.source_weight", "prn.target_weight", "prn.threshold"], lambda c: 0
        ),
    ),
    Declaration(
        PAPER_PRN | {"prn.noise_mask": True},
        idle={"prn.replace_noisy": lambda c: c.warmup_steps},
    ),
    Declaration(
        {"prn.plus": True, "prn.enabled": True},
        *("", "prn", "prn_plus:PrnPlus"),
        needs=("teacher", "source"),
    ),
    Declaration(TEACHER | SOURCE | {"mix.classmix": True}, "", "classmix", "classmix:ClassMix"),
    Declaration(
        {"strong_view.enabled": True},
        *("strong_view.", "augment", "strong_view:StrongView"),
        needs=("teacher",),
    ),
    Declaration(
        TEACHER | {"strong_view.enabled": False},
        *("mix.jitter mix.blur", "augment", "photometric:Photometric"),
    ),
    Declaration(
        {"model.tune": "none"} | TEACHER | {"mix.token_dropout": True},
        *("", "token_dropout", "token_dropout:TokenDropout"),
    ),
    Declaration(
        {"tcr.keep": True},
        *("tcr.", "tcr", "tcr:Tcr"),
        needs=("teacher",),
        # The pass before step 1 is the same for every interval.
        idle={"tcr.interval": lambda c: c.tcr.interval},
    ),
    Declaration(
        {"pseudo.negative_weight": True},
        *("pseudo.negative_threshold", "negative", "adaptive:NegativeLabels"),
        needs=("teacher",),
    ),
    Declaration(
        {"contrast.weight": True},
        *("contrast.temperature contrast.samples", "contrast", "contrast:PixelContrast"),
    ),
    # Any part may change the teacher's labels, as DT-ST's thresholds do from step 1.
    Declaration(TEACHER | {"contrast.weight": True}, "contrast.refined"),
    Declaration(
        LEARNING_ENCODER | {"feature_distance.weight": True},
        *("feature_distance.", "feature_distance", "feature_distance:FeatureDistance"),
        needs=("source",),
    ),
    Declaration(
        LEARNING_ENCODER | {"feature_loss.weight": True},
        *("feature_loss.", "feature_loss", "feature_loss:FeatureLoss"),
        needs=("teacher", "source"),
    ),
    Declaration(
        {"mic.weight": True},
        *("mic. mix.jitter mix.blur", "mic", "masking:MaskedConsistency"),
        needs=("teacher",),
    ),
)
# It comes after the plugged-in parts, and so sees what they did.
DIAGNOSTICS = Declaration(TEACHER, "", "diagnostics", "diagnostics:Diagnostics")


def acting(config: Config) -> Iterator[Declaration]:
    return (part for part in PARTS if not part.obstacle(config))


def needs(config: Config, need: Need) -> list[str]:
    """The keys that turn on a part which needs this."""
    return [part.switch for part in acting(config) if need in part.needs]


def shut_out(config: Config) -> list[str]:
    """The keys that turn on a part which cannot act on the frozen encoder."""
    blocked = [
        part for part in PARTS if part.code and LEARNING_ENCODER.items() <= part.when.items()
    ]
    on = [part.switch for part in blocked if attrgetter(part.switch)(config)]
    return on if config.model.frozen_encoder else []


def uses_target(config: Config) -> bool:
    return bool(needs(config, "target"))


def why_unused(config: Config, key: str) -> str | None:
    """What keeps `key` from acting under `config`, or None if it may act."""
    obstacles = []
    # A plugged-in part may read any key.
    for part in [] if config.parts else [part for part in PARTS if part.mentions(key)]:
        obstacle, switches = part.obstacle(config), list(part.when)
        if obstacle is None or key in switches[: switches.index(obstacle) + 1]:
            return None
        obstacles.append(obstacle)
    obstacles = [SHOWN_AS.get(key, key) for key in obstacles]
    return (
        f"{obstacles[0]} is {str(attrgetter(obstacles[0])(config)).lower()}" if obstacles else None
    )


def idle_steps(config: Config, key: str) -> int:
    """The steps before `key` first has an effect. Until then, runs that differ in it are one."""
    rules = [] if config.parts else [part.idle[key] for part in PARTS if key in part.idle]
    idle = (
        config.source_steps + max(rules[0](config), 0)
        if rules and attrgetter(key)(config) != AUTO
        else 0
    )
    return int(min(idle, config.train.steps - 1))
