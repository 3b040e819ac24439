"""Every setting of a run. docs/configuration.md explains each key."""

from typing import Annotated, Literal

from pydantic import Field

from raysegda.config.types import (
    AUTO,
    Auto,
    Count,
    Positive,
    Section,
    Share,
    ShareRange,
    Size,
    Weight,
)


class DataSettings(Section):
    source: str | None = None
    target: str | None = None
    val: str | None = None
    crop: Size = (512, 512)
    source_size: Auto[Size | None] = AUTO
    target_size: Auto[Size | None] = AUTO
    batch: Annotated[int, Field(ge=1, le=1024)] = 2
    max_class_share: Share = 0.75


class RareClassSettings(Section):
    enabled: bool = False
    temperature: Positive = 0.01
    uniform_share: Share = 0.1
    min_pixels: Auto[Annotated[int, Field(ge=0)]] = AUTO
    min_crop_pixels: Auto[Annotated[int, Field(ge=0)]] = AUTO


class ModelSettings(Section):
    encoder: str = "resnet50.a1_in1k"
    pretrained: bool | str = True
    head: Literal["mlp", "daformer"] = "daformer"
    width: Annotated[int, Field(ge=1, le=4096)] = 256


class OptimSettings(Section):
    lr: Auto[Positive] = AUTO
    head_lr_factor: Positive = 10.0
    weight_decay: Weight = 0.01
    warmup: Share = 0.0375


class TrainSettings(Section):
    steps: Count = 40_000
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    groups: Auto[Annotated[int, Field(ge=1, le=1024)]] = AUTO
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    threads: Count | None = None
    checkpoint_every: Count = 1000
    evaluate_every: Auto[Count] = AUTO
    log_every: Count = 50


class TeacherSettings(Section):
    enabled: bool = False
    momentum: Share = 0.999


class PseudoSettings(Section):
    threshold: Share = 0.968


class MixSettings(Section):
    classmix: bool = True
    jitter: Share = 0.8
    blur: Share = 0.5


class FourierSettings(Section):
    enabled: bool = False
    band: Annotated[float, Field(ge=0, le=0.5)] = 0.005


class PrnSettings(Section):
    enabled: bool = False
    noise_mask: bool = True
    source_weight: Weight = 25.0
    target_weight: Weight = 1.0
    threshold: Share = 0.968
    band: ShareRange = (0.05, 0.2)


class ContrastSettings(Section):
    weight: Weight = 0.0
    refined: bool = True
    temperature: Annotated[float, Field(ge=0.01)] = 0.1
    samples: Annotated[int, Field(ge=2, le=16384)] = 1024


class FeatureDistanceSettings(Section):
    weight: Weight = 0.0
    classes: Auto[list[str]] = AUTO


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    data: DataSettings = DataSettings()
    rare_class: RareClassSettings = RareClassSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    train: TrainSettings = TrainSettings()
    teacher: TeacherSettings = TeacherSettings()
    pseudo: PseudoSettings = PseudoSettings()
    mix: MixSettings = MixSettings()
    fourier: FourierSettings = FourierSettings()
    prn: PrnSettings = PrnSettings()
    contrast: ContrastSettings = ContrastSettings()
    feature_distance: FeatureDistanceSettings = FeatureDistanceSettings()

    @property
    def warmup_steps(self) -> int:
        return max(1, round(self.optim.warmup * self.train.steps))

    @property
    def uses_target(self) -> bool:
        return self.teacher.enabled or self.fourier.enabled
