"""The student that `distill` trains: as large as can be, and still about ten times as fast.

It counts work, never a clock, so the same command plans the same run.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from raysegda.config.loading import Settings
from raysegda.data.dataset import Dataset
from raysegda.data.images import fitted_size
from raysegda.data.survey import typical_size
from raysegda.models.trained import MIN_SIDE, TrainedModel, place

# The margin is for further threads, which help the teacher more, and for resizing large images.
SPEED_UP, PROMISED = 14, 10
# Shares of the teacher's pixels. Below the first, the smaller encoder on a larger frame is better.
GOOD_SHARE, LEAST_SHARE = 0.7, 0.25
MAX_CROP, CROP_SHARE = 192, 0.8
MAX_IMAGES = 400  # the default steps draw a dozen crops of each


@dataclass(frozen=True)
class Student:
    """Its costs are in the operations that a large network does in the same time, on a CPU."""

    encoder: str
    width: int
    fixed: float
    per_pixel: float


LARGE = Student("mobilenetv3_large_100.ra_in1k", 64, 4.5e8, 21e3)
SMALL = Student("mobilenetv4_conv_small.e2400_r224_in1k", 32, 3e8, 14e3)


def plan_student(teacher: TrainedModel, images: Dataset) -> tuple[Settings, list[str]]:
    """Settings for the preset `distill`, and warnings."""
    native = typical_size(images)
    frame = fitted_size(*native, teacher.intake.frame_box(native, teacher.frame_size))
    blank = np.zeros((*native[::-1], teacher.intake.count), teacher.intake.dtype)
    work = operations(teacher, blank)
    # Pixels that the teacher only got by enlarging hold nothing more.
    width, height = min(native, frame, key=math.prod)
    for student in (LARGE, SMALL):
        share = (work / SPEED_UP - student.fixed) / student.per_pixel / (width * height)
        if share >= GOOD_SHARE:
            break
    scale = math.sqrt(min(max(share, LEAST_SHARE), 1))
    box = [max(round(scale * side), MIN_SIDE) for side in (width, height)]
    settings: Settings = {
        "model.encoder": student.encoder,
        "model.width": student.width,
        "data.target_size": box,
        "data.crop": max(min(32 * round(CROP_SHARE * min(box) / 32), MAX_CROP), 64),
        "data.target_images": MAX_IMAGES if len(images) > MAX_IMAGES else None,
        "data.unscored": list(teacher.unscored),
    }
    gain = work / (student.fixed + student.per_pixel * math.prod(box))
    warning = f"The teacher is small already: the student will be about {gain:.1f} times as fast."
    return settings, [warning] * (gain < PROMISED)


def operations(model: TrainedModel, image: np.ndarray) -> float:
    """Of the matrix products and convolutions that segment `image`."""

    def linear(inputs: Any, weight: Any, *rest: Any, **options: Any) -> int:
        return 2 * math.prod(inputs) * weight[0]

    def attention(query: Any, key: Any, *rest: Any, **options: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    # Kernels of the CPU that the counter does not know.
    aten = torch.ops.aten
    own = {aten.mkldnn_linear: linear, aten._scaled_dot_product_flash_attention_for_cpu: attention}
    place(model.network, torch.device("cpu"))
    with FlopCounterMode(display=False, custom_mapping=own) as counter:
        model.segment(image)
    return counter.get_total_flops()
