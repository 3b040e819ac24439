"""Every setting of a run. docs/configuration.md explains each key."""

from typing import Annotated, Any, Literal

from pydantic import Field

from raysegda.config.types import (
    AUTO,
    Auto,
    BandList,
    Count,
    Locations,
    Positive,
    PositiveRange,
    Precision,
    Section,
    Share,
    ShareRange,
    Size,
    Weight,
)

# With sides that are multiples of this, each of HRDA's windows falls on whole logits.
HRDA_MULTIPLE = 64

BenchmarkName = Literal[
    "gta-cityscapes",
    "synthia-cityscapes",
    "cityscapes-darkzurich",
    "cityscapes-acdc",
    "gta-cdriving",
]


class PlanSettings(Section):
    minutes: Annotated[float, Field(ge=0.1, le=100_000)] | None = None


class DataSettings(Section):
    source: Locations | None = None
    source_weights: list[Positive] | None = None
    target: str | None = None
    labelled: str | None = None
    labelled_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    val: str | None = None
    unscored: Auto[list[str]] = AUTO
    benchmark: BenchmarkName | None = None
    root: str | None = None
    crop: Auto[Size] = AUTO
    teacher_crop: Auto[Size] = AUTO
    source_size: Auto[Size | None] = AUTO
    target_size: Auto[Size | None] = AUTO
    source_bands: BandList | None = None
    scaling: Literal["own", "source"] = "own"
    source_images: Auto[Count | None] = AUTO
    target_images: Auto[Count | None] = AUTO
    batch: Auto[Annotated[int, Field(ge=1, le=1024)]] = AUTO
    max_class_share: Auto[Share] = AUTO
    oversample: Auto[Share] = AUTO

    @property
    def sources(self) -> dict[str, str]:
        """By key: data.source, then data.source.2 and so on."""
        listed = [self.source] if isinstance(self.source, str) else self.source or []
        return {f"data.source.{n}".removesuffix(".1"): path for n, path in enumerate(listed, 1)}

    @property
    def locations(self) -> dict[str, str]:
        """Of every dataset that is set, by key."""
        others = {f"data.{role}": getattr(self, role) for role in ("labelled", "target", "val")}
        return self.sources | {key: path for key, path in others.items() if path}


class SourceSettings(Section):
    enabled: bool = True
    recipe: Literal["daformer", "dtst"] = "daformer"
    scale: Auto[PositiveRange] = AUTO
    greyscale: Auto[Share] = AUTO
    strong_colour: bool = False


class RareClassSettings(Section):
    enabled: bool = False
    temperature: Positive = 0.01
    uniform_share: Auto[Share] = AUTO
    min_pixels: Auto[Annotated[int, Field(ge=0)]] = AUTO
    min_crop_pixels: Auto[Annotated[int, Field(ge=0)]] = AUTO


class Architecture(Section):
    """What a file of weights needs to become a network."""

    encoder: Auto[str] = AUTO
    # `own` is another library's network, which brings its head. `encoder` then only names it.
    head: Auto[Literal["mlp", "daformer", "deeplabv2", "detail", "own"]] = AUTO
    width: Auto[Annotated[int, Field(ge=1, le=4096)]] = AUTO
    dilations: Auto[Annotated[list[Count], Field(min_length=1, max_length=16)]] = AUTO
    align_corners: Auto[bool] = AUTO
    hrda: Auto[bool] = AUTO
    tune: Auto[Literal["none", "adapters", "late", "all"]] = AUTO
    token_size: Auto[Annotated[int, Field(ge=2, le=4096)]] = AUTO
    detail_stride: Auto[Literal[1, 2]] = AUTO
    bands: Auto[BandList] = AUTO
    mean: Auto[Annotated[list[float], Field(min_length=3, max_length=3)]] = AUTO
    std: Auto[Annotated[list[Positive], Field(min_length=3, max_length=3)]] = AUTO


class ModelSettings(Architecture):
    pretrained: bool | str = True
    init: str | None = None
    frozen_norm: bool = False
    renormalise: Auto[bool] = AUTO

    @property
    def frozen_encoder(self) -> bool:
        """False until `auto` is settled."""
        return self.tune == "none"


class LossSettings(Section):
    dice: Auto[Weight] = AUTO
    balance: Auto[Share] = AUTO


class OptimSettings(Section):
    kind: Literal["adamw", "sgd"] = "adamw"
    lr: Auto[Positive] = AUTO
    head_lr_factor: Auto[Positive] = AUTO
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    weight_decay: Weight = 0.01
    warmup: Share = 0.0375
    power: Weight = 1.0
    horizon: Annotated[float, Field(ge=1)] = 1.0


class TrainSettings(Section):
    steps: Count = 40_000
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    groups: Auto[Annotated[int, Field(ge=1, le=1024)]] = AUTO
    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Precision = "auto"
    deterministic: bool = False
    recompute: bool = False
    graphs: bool = True
    compile: Literal[False, True, "graphs"] = False
    threads: Count | None = None
    checkpoint_every: Count = 1000
    evaluate_every: Auto[Count] = AUTO
    log_every: Count = 50


class TeacherSettings(Section):
    enabled: bool = False
    update: Literal["ema", "interval", "dtu", "fixed"] = "ema"
    model: str | None = None
    momentum: Share = 0.999
    gamma: Share = 0.99
    interval: Count = 12
    max_interval: Annotated[int, Field(ge=1, le=100_000)] = 50
    score: Literal["snd", "entropy"] = "snd"
    is_result: bool = False
    start: Auto[Annotated[float, Field(ge=0, lt=1)]] = AUTO
    flip: bool = False


class PseudoSettings(Section):
    rule: Literal["confidence", "adaptive"] = "confidence"
    threshold: Share = 0.968
    floor: Auto[Share] = AUTO
    negative_weight: Weight = 0.0
    negative_threshold: Auto[Share | None] = AUTO
    score_momentum: Share = 0.9
    ignore_margins: bool = False
    margins: Auto[Annotated[list[Share], Field(min_length=4, max_length=4)]] = AUTO
    margins_of: Auto[Literal["frame", "crop"]] = AUTO


class MixSettings(Section):
    classmix: Auto[bool] = AUTO
    token_dropout: Auto[Annotated[float, Field(ge=0, lt=1)]] = AUTO
    jitter: Auto[Share] = AUTO
    blur: Auto[Share] = AUTO


class StrongViewSettings(Section):
    enabled: bool = False
    scale: Auto[PositiveRange] = AUTO
    cutout: Share = 0.25


class FourierSettings(Section):
    enabled: bool = False
    band: Annotated[float, Field(ge=0, le=0.5)] = 0.005


class DsuSettings(Section):
    probability: Share = 0.0


class PrnSettings(Section):
    enabled: bool = False
    plus: bool = False
    noise_mask: bool = True
    replace_noisy: bool = True
    source_weight: Weight = 25.0
    target_weight: Weight = 1.0
    threshold: Share = 0.968
    band: ShareRange = (0.05, 0.2)
    revision: Auto[Literal[1, 2]] = AUTO


class ContrastSettings(Section):
    weight: Weight = 0.0
    refined: bool = True
    temperature: Annotated[float, Field(ge=0.01)] = 0.1
    samples: Annotated[int, Field(ge=2, le=16384)] = 1024


class FeatureDistanceSettings(Section):
    weight: Weight = 0.0
    classes: Auto[list[str]] = AUTO


class FeatureLossSettings(Section):
    weight: Weight = 0.0
    encoder: Literal["dinov2_small", "dinov2_base", "dinov2_large"] = "dinov2_large"


class MicSettings(Section):
    weight: Weight = 0.0
    ratio: Share = 0.7
    patch: Auto[Count] = AUTO
    images: Auto[Literal["target", "both"]] = AUTO


class TcrSettings(Section):
    keep: Share = 0.0
    interval: Auto[Count] = AUTO
    rank: Literal["consistency", "entropy"] = "consistency"
    classes: Auto[list[str] | None] = AUTO
    companions: Auto[list[list[str]]] = AUTO
    balance_images: bool = True


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    plan: PlanSettings = PlanSettings()
    data: DataSettings = DataSettings()
    source: SourceSettings = SourceSettings()
    rare_class: RareClassSettings = RareClassSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    optim: OptimSettings = OptimSettings()
    train: TrainSettings = TrainSettings()
    teacher: TeacherSettings = TeacherSettings()
    pseudo: PseudoSettings = PseudoSettings()
    mix: MixSettings = MixSettings()
    strong_view: StrongViewSettings = StrongViewSettings()
    fourier: FourierSettings = FourierSettings()
    dsu: DsuSettings = DsuSettings()
    prn: PrnSettings = PrnSettings()
    contrast: ContrastSettings = ContrastSettings()
    feature_distance: FeatureDistanceSettings = FeatureDistanceSettings()
    feature_loss: FeatureLossSettings = FeatureLossSettings()
    mic: MicSettings = MicSettings()
    tcr: TcrSettings = TcrSettings()
    # Each has `class: module:Name`, and that class's own settings.
    parts: list[dict[str, Any]] = Field(default_factory=list)

    @property
    def supervised(self) -> bool:
        """Whether a step has labelled crops: the source's, or those of data.labelled."""
        return self.source.enabled or bool(self.data.labelled)

    @property
    def warmup_steps(self) -> int:
        return max(1, round(self.optim.warmup * self.train.steps))

    @property
    def source_steps(self) -> int:
        """The steps before self-training begins."""
        waits = self.teacher.enabled and self.teacher.start != AUTO
        return int(self.teacher.start * self.train.steps) if waits else 0

    @property
    def given_models(self) -> dict[str, str]:
        """The trained models that the run reads, by key."""
        given = {"model.init": self.model.init, "teacher.model": self.teacher.model}
        return {key: location for key, location in given.items() if location}

    @property
    def plugins(self) -> list[str]:
        """The `module:Name` of each class that is the user's own."""
        names = [self.model.encoder, *(str(part.get("class")) for part in self.parts)]
        return [name for name in names if ":" in name]
