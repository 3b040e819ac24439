"""The plan: a model, sizes, losses and sampling that follow from the data and the budget.

It settles `auto` keys wherever `plan.minutes` is set. docs/adapting.md states the same rules.
"""

import math
from typing import TYPE_CHECKING

from raysegda.config.loading import Settings
from raysegda.config.schema import Config
from raysegda.config.types import AUTO, MAX_SIDE
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fitted_size
from raysegda.data.survey import thinnest_class, typical_size
from raysegda.data.tokens import MAX_CELL, cell_size
from raysegda.runs.budget import TRANSFORMERS, Budget, encoder_seconds, frame_seconds

if TYPE_CHECKING:
    from raysegda.models.stored import StoredModel

# From cheap to dear: the encoder, the tokens of a frame, and the frames that they must pay for.
LADDER = (
    ("dinov2_small", 256, 60),
    ("dinov2_small", 450, 80),
    ("dinov2_small", 700, 100),
    ("dinov2_small", 1000, 120),
    ("dinov2_small", 1400, 160),
    ("dinov2_base", 1400, 200),
    ("dinov2_base", 1700, 500),
    ("dinov2_large", 1700, 2000),
)
TOKEN_KEYS = (
    *("model.encoder", "model.token_size", "model.detail_stride", "model.tune"),
    *("data.source_size", "data.target_size", "data.source_images", "data.target_images"),
)
MIN_IMAGES, TCR_IMAGES_A_MINUTE = 8, 60
SOURCE_SHARE = 0.6  # of the frames
# A token that spans fewer of an image's own pixels sees little more than their blur.
MIN_TOKEN_SPAN, MIN_TOKENS = 7.5, 256
MIN_TOKEN_SIZE = 12
# In pixels of the frame: what the thinnest class should have, and below what it would be lost.
GOOD_THICKNESS, MIN_THICKNESS = 3.0, 1.5
FEW_CLASSES = 4
AMPLE_MINUTES = 15  # from which a wider head on more crops gains more than further steps
# The longer a frozen encoder's head learns from its own guesses, the further it drifts.
SELF_TRAINING_STEPS = 600
CROP_CELLS, MAX_CROP = 8, 128
# An encoder is trained too once the budget pays for this many steps on such crops.
TUNING_STEPS, TUNING_CROP_CELLS = 2000, 24

# For what a frozen DINOv2 cannot serve: HRDA, the other heads, or weights from a file.
SMALL_CNN: Settings = {
    "model.encoder": "resnet18.a1_in1k",
    "model.head": "mlp",
    "model.width": 64,
    "data.crop": 192,
    "data.batch": 2,
}


def small_frame(config: Config) -> Box:
    return (720, 360) if config.model.encoder in TRANSFORMERS else (576, 288)


def wants_detail_head(config: Config) -> bool:
    """Unless a setting rules it out. `model.init` has filled in its own keys by now."""
    model = config.model
    if model.head != AUTO or model.frozen_encoder:
        return model.head in ("detail", AUTO)
    if model.hrda is True or config.plan.minutes is None:
        return False
    if model.encoder == AUTO:
        return model.pretrained is True
    return model.encoder in TRANSFORMERS and bool(model.pretrained)


def keeping_thin_classes(box: Box, dataset: Dataset, source: Dataset | None) -> Box:
    """`box`, enlarged if its frames would lose the thinnest class, up to the images' own size."""
    native = typical_size(dataset)
    side = math.sqrt(math.prod(fitted_size(*native, box)))
    if source is None or side * (thinnest := thinnest_class(source)).share >= MIN_THICKNESS:
        return box
    own_side = thinnest.side if dataset is source else math.sqrt(math.prod(native))
    needed = min(MIN_THICKNESS / thinnest.share, own_side)
    return _box(dataset, needed) if needed > side + 1 else box


def plan_tokens(
    config: Config, datasets: dict[str, Dataset], start: "StoredModel | None"
) -> Settings:
    """The encoder, the size of frames and tokens, and how many frames the budget pays for."""
    source, target = datasets.get("data.source"), datasets.get("data.target")
    domains = [dataset for dataset in (source, target) if dataset]
    budget = Budget.of(config) if config.plan.minutes else None
    affordable = [
        rung
        for rung in LADDER
        if not budget or rung[2] * encoder_seconds(*rung[:2]) <= budget.for_encoder
    ]
    encoder, tokens, _ = (affordable or LADDER[:1])[-1]
    encoder = encoder if config.model.encoder == AUTO else config.model.encoder
    sides = [math.sqrt(math.prod(typical_size(dataset))) for dataset in domains]
    across = math.sqrt(min(tokens, max((min(sides) / MIN_TOKEN_SPAN) ** 2, MIN_TOKENS)))
    thinness, own_side = thinnest_class(source) if source else (1.0, sides[0])
    token_size = config.model.token_size
    given = _given_side(config, source, target)
    if token_size == AUTO:
        side = given or max(min(GOOD_THICKNESS / thinness, own_side), MIN_TOKEN_SIZE * across)
        token_size = _whole_cells(side / across)
    side = across * token_size
    if start and start.frame_size and target:
        side = math.sqrt(math.prod(fitted_size(*typical_size(target), start.frame_size)))
    planned: Settings = {
        "model.encoder": encoder,
        "model.token_size": token_size,
        "data.source_size": _box(domains[0], side, token_size),
        "data.target_size": _box(domains[-1], side, token_size),
        "model.detail_stride": 1 if _needs_every_pixel(source, thinness * side) else 2,
    }
    if start and not source:
        planned["data.target_size"] = start.frame_size
    cost = frame_seconds(encoder, max(side, given) ** 2, token_size)
    # Four crops of each domain, forwards and backwards, in half of the steps for the target.
    tuning_cost = 4 * 1.5 * 3 * TUNING_STEPS * encoder_seconds(encoder, TUNING_CROP_CELLS**2)
    # What is given, or comes from model.init, is filled in already.
    tune = config.model.tune
    if tune == AUTO:
        tune = "none" if budget and budget.seconds * budget.encoder_speed < tuning_cost else "late"
    if tune == "none" and budget:
        planned |= _image_counts(int(budget.for_encoder / cost), source, target)
    return planned | {"model.tune": tune}


def surveyed_images(config: Config, target: Dataset | None) -> Settings:
    """TCR predicts every target image several times, which a budget must bound."""
    count = round(TCR_IMAGES_A_MINUTE * (config.plan.minutes or 0))
    bounded = config.tcr.keep and target and MIN_IMAGES <= count < len(target)
    return {"data.target_images": count} if bounded else {}


def plan_head(config: Config, class_count: int) -> Settings:
    """What the detail head trains with, once the frames are settled."""
    model, cell = config.model, cell_size(config.model.token_size)
    cells = min(CROP_CELLS, round(MAX_CROP / cell)) if model.frozen_encoder else TUNING_CROP_CELLS
    crop = max(4 * round(cells * cell / 4), 32)
    ample = (config.plan.minutes or 0) >= AMPLE_MINUTES
    frames = [box for box in (config.data.source_size, config.data.target_size) if box]
    return {
        "model.width": 256 if ample else 128,
        "data.crop": max(min([crop, *(4 * (min(box) // 4) for box in frames)]), 32),
        "data.batch": 8 if ample and model.frozen_encoder else 4,
        "data.max_class_share": 1.0,
        "data.oversample": 0.5,
        "loss.balance": 0.25,
        # With many classes most are absent from a batch, and their Dice is noise.
        "loss.dice": 1.0 if class_count <= FEW_CLASSES else 0.0,
        "teacher.start": 0.0
        if model.init
        else max(0.5, round(1 - SELF_TRAINING_STEPS / config.train.steps, 3)),
        # With no source labels to pull back, a full floor inflates a class.
        "pseudo.floor": 1.0 if config.source.enabled else 0.5,
        # With two or three classes, half of them is mostly the whole background or none of it.
        "mix.classmix": class_count > 3,
        "mix.token_dropout": 0.375,
        # The pixel branch has colour noise of its own, and tokens cannot be recoloured.
        **({"mix.jitter": 0.0, "mix.blur": 0.0} if model.frozen_encoder else {}),
    }


def _given_side(config: Config, source: Dataset | None, target: Dataset | None) -> float:
    """Of the larger frames whose size the user has set, or 0."""
    domains = (source, config.data.source_size), (target, config.data.target_size)
    given = [fitted_size(*typical_size(d), box) for d, box in domains if d and box != AUTO]
    return math.sqrt(max(map(math.prod, given), default=0))


def _whole_cells(size: float) -> int:
    """A token size, rounded up until each of its cells is an even number of pixels."""
    step = 2 * math.ceil(size / MAX_CELL)
    return step * math.ceil(size / step - 0.1)


def _box(dataset: Dataset, side: float, multiple: int = 1) -> Box:
    """The shape of its typical image, with the area `side`²."""
    width, height = typical_size(dataset)
    scale = side / math.sqrt(width * height) / multiple
    first, second = (min(max(multiple * round(scale * n), 32), MAX_SIDE) for n in (width, height))
    return first, second


def _needs_every_pixel(source: Dataset | None, thickness: float) -> bool:
    """Logits for every pixel cost little with few classes, and a hairline needs them."""
    return source is not None and (len(source.manifest.classes) <= FEW_CLASSES or thickness < 2)


def _image_counts(frames: int, source: Dataset | None, target: Dataset | None) -> Settings:
    """What one domain does not need goes to the other."""
    sources, targets = (len(dataset) if dataset else 0 for dataset in (source, target))
    for_source = min(sources, max(round(SOURCE_SHARE * frames), frames - targets, MIN_IMAGES))
    for_target = min(targets, max(frames - for_source, MIN_IMAGES))
    return {
        "data.source_images": for_source if for_source < sources else None,
        "data.target_images": for_target if for_target < targets else None,
    }
