"""What a number of minutes buys. It counts work, never a clock, so the same run is planned again.

Costs are in seconds of one core of a 2021 server without bf16, while its other cores are busy.
"""

import math
from dataclasses import dataclass

from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.images import fitted_size
from raysegda.data.survey import typical_size
from raysegda.storage.paths import locate

# Starting Ray, preparing the folders, scoring, the report and the registry.
OVERHEAD_SECONDS, MIN_WORKING_SHARE = 65, 0.25
ENCODER_SHARE = 0.45  # of what is left
CORE_FLOPS = 42e9
BF16_SPEED, GPU_SPEED = 3, 300  # of the encoder, against one such core
# Of a step of the detail head on the source alone.
STEP_SECONDS, PIXEL_SECONDS, PIXEL_CLASS_SECONDS = 0.01, 5e-7, 2.5e-8
READING_SECONDS = 1e-7  # for a pixel
CNN_PIXEL_SECONDS, CNN_BYTES = 4e-6, 45e6  # of a ResNet-18; larger weights cost in proportion
GPU_STEP_SECONDS = 0.015  # however small, as it waits for its kernels' launches
TRANSFORMERS = {  # width, depth
    "dinov2_small": (384, 12),
    "dinov2_base": (768, 12),
    "dinov2_large": (1024, 24),
}


def frame_seconds(encoder: str, pixels: float, token_size: int) -> float:
    """To read one frame, and to cache it and its tokens."""
    return encoder_seconds(encoder, pixels / token_size**2) + READING_SECONDS * pixels


def encoder_seconds(encoder: str, tokens: float) -> float:
    """For one frame. Other encoders are taken to cost what DINOv2-S does."""
    width, depth = TRANSFORMERS.get(encoder, TRANSFORMERS["dinov2_small"])
    return depth * (24 * width**2 * tokens + 4 * width * tokens**2) / CORE_FLOPS


@dataclass(frozen=True)
class Budget:
    minutes: float
    cores: int
    bf16: bool
    gpu: bool

    @classmethod
    def of(cls, config: Config) -> "Budget":
        """For the machine that runs the command, unless `train.device` asks for a GPU."""
        import joblib  # Its count knows a container's and a batch job's limits.
        import torch

        from raysegda.models.devices import gpu_problem
        from raysegda.models.precision import compute_dtype

        train = config.train
        assert config.plan.minutes is not None
        gpu = train.device == "gpu" or (train.device == "auto" and not gpu_problem())
        bf16 = compute_dtype(train.precision, torch.device("cpu")) == torch.bfloat16
        return cls(config.plan.minutes, joblib.cpu_count(), bf16, gpu)

    @property
    def seconds(self) -> float:
        """Of the clock, for the encoder and the steps."""
        return max(60 * self.minutes - OVERHEAD_SECONDS, MIN_WORKING_SHARE * 60 * self.minutes)

    @property
    def parallel(self) -> float:
        """Two trials run at once. Further cores go to each, and help less and less."""
        return min(self.cores, math.sqrt(2 * self.cores))

    @property
    def encoder_speed(self) -> float:
        return GPU_SPEED if self.gpu else self.parallel * (BF16_SPEED if self.bf16 else 1)

    @property
    def for_encoder(self) -> float:
        return ENCODER_SHARE * self.seconds * self.encoder_speed

    def encoding_seconds(self, config: Config) -> float:
        """Of the clock, for a frozen encoder's pass over the frames that the run trains on."""
        data, model, seconds = config.data, config.model, 0.0
        for location, box, count in (
            *((source, data.source_size, data.source_images) for source in data.sources.values()),
            (data.labelled, data.target_size, data.source_images),
            (data.target, data.target_size, data.target_images),
        ):
            if location and model.frozen_encoder:
                dataset = Dataset(location)
                pixels = math.prod(fitted_size(*typical_size(dataset), box))
                each = frame_seconds(model.encoder, pixels, model.token_size)
                seconds += min(count or len(dataset), len(dataset)) * each
        return seconds / self.encoder_speed

    def step_seconds(self, config: Config, class_count: int) -> float:
        """Of the clock, for a step on the source, with the machine's other cores busy too."""
        from raysegda.models.stored import model_file

        data, model, crops = config.data, config.model, config.data.batch * config.train.groups
        # Under the strong view the teacher sees whole frames, but only forwards.
        whole = math.prod(data.teacher_crop) / 3 if config.strong_view.enabled else 0
        pixels = crops * (math.prod(data.crop) + whole)
        if model.head == "detail":
            per_class = PIXEL_CLASS_SECONDS * class_count * 2 / model.detail_stride
            head = STEP_SECONDS + pixels * (PIXEL_SECONDS * (model.width / 128) ** 1.5 + per_class)
        else:
            weights = model_file(locate(model.init)).stat().st_size if model.init else CNN_BYTES
            head = pixels * CNN_PIXEL_SECONDS * max(weights / CNN_BYTES, 1)
        seconds = GPU_STEP_SECONDS + head / GPU_SPEED if self.gpu else head / self.parallel
        if model.frozen_encoder or model.encoder not in TRANSFORMERS:
            return seconds
        tokens = math.prod(config.data.crop) / model.token_size**2
        # The backward pass costs twice the forward one.
        encoder = 3 * crops * encoder_seconds(model.encoder, tokens)
        return seconds + encoder / self.encoder_speed
