"""The value of each `auto` setting. docs/configuration.md states the same rules."""

import math
from typing import TYPE_CHECKING

import numpy as np

from raysegda.config import benchmarks
from raysegda.config.benchmarks import BENCHMARKS
from raysegda.config.loading import Settings, as_settings, build, flatten
from raysegda.config.migration import ADDED
from raysegda.config.schema import Architecture, Config
from raysegda.config.types import AUTO
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fitted_size
from raysegda.data.survey import typical_size
from raysegda.data.tokens import cell_size
from raysegda.runs import planning

if TYPE_CHECKING:
    from raysegda.models.stored import StoredModel

DAFORMER = Architecture(
    encoder="mit_b5",
    head="daformer",
    width=256,
    dilations=[6, 12, 18, 24],
    align_corners=False,
    hrda=False,
    tune="all",
    token_size=16,
    detail_stride=2,
    bands=[1, 2, 3],
)
# The papers' values of the keys that a plan may settle otherwise.
UNPLANNED: Settings = flatten({k: v for k, v in ADDED.items() if k != "model"}) | {
    "data.batch": 2,
    "data.max_class_share": 0.75,
    "mix.classmix": True,
    "mix.jitter": 0.8,
    "mix.blur": 0.5,
    "prn.revision": 2,
}
# Each optimiser's published rate, and the length of run that it was chosen for.
PAPER_RATES = {"adamw": (6e-5, 40_000), "sgd": (2.5e-4, 20_000)}
MAX_LR_BOOST = 8
HEAD_LR_FACTOR = 10.0
# DINOv2's features are lost at a rate that suits an ImageNet encoder.
DINOV2_SLOWDOWN = 12
# The detail head's rate from random weights, and the share of it that suits a trained one.
DETAIL_RATES, DETAIL_TUNING = {"adamw": 3e-3, "sgd": 5e-2}, 0.1
# DAFormer's pixel count, as a share of the crop that it chose it for.
RARE_CROP_SHARE = 1500 / 512**2
# Ten points for a learning curve, or five where evaluations would come too close together.
EVALUATIONS, FEW_EVALUATIONS, EVALUATION_GAP, MIN_EVALUATION_GAP = 10, 5, 250, 20
TCR_INTERVAL, TCR_PASSES = 4000, 5


def resolve_automatic(
    config: Config, datasets: dict[str, Dataset], start: "StoredModel | None", classes: list[str]
) -> Config:
    """`start` is model.init. Each stage may read the ones before it."""
    # The first labelled dataset stands for them all.
    first = datasets.get("data.source") or datasets.get("data.labelled")
    datasets = datasets | ({"data.source": first} if first else {})
    # DT-ST freezes ImageNet's statistics. Freezing a source's would fix the shift in place.
    source_statistics = start and not start.frozen_norm and start.architecture.tune != "none"
    renormalise = bool(source_statistics) and not config.source.enabled
    config = _filled(config, {"model.renormalise": renormalise})
    config = _filled(config, _model(start.architecture) if start else {})
    if start and start.architecture.head == "own" and start.window:  # It takes no other size.
        config = _filled(config, {"data.crop": start.window})
    config = _filled(config, {"pseudo.floor": 0.0} if config.teacher.model else {})
    config = _planned(config, datasets, start, classes)
    config = _filled(config, planning.surveyed_images(config, datasets.get("data.target")))
    config = _filled(config, _dtst_values(config))
    config = _filled(config, _model(DAFORMER) | UNPLANNED)
    if AUTO in (config.model.mean, config.model.std):
        # Imported late, so that a finished run returns without loading torch.
        from raysegda.models.encoders import normalisation

        own = normalisation(config.model.encoder, config.model.pretrained)
        config = _filled(config, {f"model.{key}": values for key, values in own.items()})
    config = _filled(config, _benchmark_sizes(config) if config.data.benchmark else {})
    config = _filled(config, {"data.crop": _crop(config)})
    config = _filled(config, _frames(config, datasets, _paper_frame(config)))
    config = _filled(config, _benchmark_values(config) if config.data.benchmark else {})
    config = _filled(config, {"data.unscored": list(start.unscored) if start else []})
    return _filled(config, _schedule(config) | _from_data(config, datasets))


def _planned(
    config: Config, datasets: dict[str, Dataset], start: "StoredModel | None", classes: list[str]
) -> Config:
    if planning.wants_detail_head(config):
        config = _filled(config, {"model.head": "detail"})
        # A run that has begun keeps its plan, whatever the machine.
        if any(as_settings(config)[key] == AUTO for key in planning.TOKEN_KEYS):
            planned = planning.plan_tokens(config, datasets, start)
            config = _filled(config, planned | _shared_count(config, planned, datasets))
        return _filled(config, planning.plan_head(config, len(classes)))
    if config.plan.minutes is None:
        return config
    config = _filled(config, planning.SMALL_CNN)
    return _filled(config, _frames(config, datasets, planning.small_frame(config)))


def _shared_count(config: Config, planned: Settings, datasets: dict[str, Dataset]) -> Settings:
    """Several sources share the frames that the budget has for one."""
    sources = len(config.data.sources)
    if sources < 2 or "data.source_images" not in planned:
        return {}
    shared = planned["data.source_images"] or len(datasets["data.source"]) * sources
    return {"data.source_images": max(shared // sources, planning.MIN_IMAGES)}


def _dtst_values(config: Config) -> Settings:
    """As in its authors' code."""
    benchmark, values = BENCHMARKS.get(str(config.data.benchmark)), Settings()
    if benchmark and benchmark.unscored:  # Their network has no outputs for those.
        outputs = len(benchmarks.CITYSCAPES_CLASSES) - len(benchmark.unscored)
        values["pseudo.negative_threshold"] = 1 / outputs
    if config.source.recipe != "dtst" or config.model.frozen_encoder:
        return values
    recipe = benchmark.source_recipe if benchmark else benchmarks.SourceRecipe()
    values |= {"data.crop": recipe.crop, "data.batch": recipe.batch}
    values |= {"source.scale": recipe.scale, "source.greyscale": recipe.greyscale}
    return values | ({"data.target_size": benchmark.whole_size} if benchmark else {})


def _model(architecture: Architecture) -> Settings:
    return {f"model.{key}": value for key, value in as_settings(architecture).items()}


def _filled(config: Config, values: Settings) -> Config:
    settings = as_settings(config)
    return build(Config, settings | {k: v for k, v in values.items() if settings[k] == AUTO})


def _crop(config: Config) -> int:
    return 1024 if config.model.hrda else 512


def _paper_frame(config: Config) -> Box:
    """As high as the crop and twice as wide, like DAFormer's Cityscapes."""
    width, height = config.data.crop
    return max(width, 2 * height), height


def _frames(config: Config, datasets: dict[str, Dataset], box: Box) -> Settings:
    source, sizes = datasets.get("data.source"), {}
    for role in ("source", "target"):
        # Without a target, the model is still used on images like the source's.
        dataset = datasets.get(f"data.{role}") or source
        if getattr(config.data, f"{role}_size") == AUTO:
            kept = planning.keeping_thin_classes(box, dataset, source) if dataset else box
            sizes[f"data.{role}_size"] = kept
    return sizes


def _benchmark_sizes(config: Config) -> Settings:
    benchmark = BENCHMARKS[str(config.data.benchmark)]
    factor = 2 if config.model.hrda else 1
    sizes = {
        "data.source_size": [factor * side for side in benchmark.source_size],
        "data.target_size": [factor * side for side in benchmark.target_size],
    }
    if config.strong_view.enabled and not config.model.hrda:
        sizes["data.target_size"] = list(benchmark.whole_size)
        sizes["data.crop"] = list(benchmark.strong_crop)
    return sizes


def _benchmark_values(config: Config) -> Settings:
    benchmark, hrda = BENCHMARKS[str(config.data.benchmark)], config.model.hrda
    values: Settings = {
        "data.unscored": list(benchmark.unscored),
        "rare_class.uniform_share": 0.0,
        "rare_class.min_pixels": benchmarks.RARE_CLASS_PIXELS,
        "feature_distance.classes": benchmarks.THINGS,
        "strong_view.scale": benchmark.strong_scale,
        "mic.images": "both" if benchmark.adverse and config.source.enabled else "target",
        "tcr.classes": list(benchmark.pasted),
        "tcr.companions": benchmarks.COMPANIONS,
    }
    if hrda and benchmark.hrda_margins:
        values["pseudo.margins"] = benchmarks.HRDA_MARGINS
    elif not hrda and benchmark.margins:
        values["pseudo.margins"] = benchmarks.MARGINS
        # DAFormer blanks rows of the crop, which is right only for a crop as high as its frames.
        values["pseudo.margins_of"] = "crop" if config.data.crop[1] == 512 else "frame"
    return values


def _schedule(config: Config) -> Settings:
    steps = config.train.steps
    rate, paper_steps = PAPER_RATES[config.optim.kind]
    slowdown = DINOV2_SLOWDOWN if "dinov2" in config.model.encoder else 1
    # A short run must cover the distance in fewer steps, unless it starts from a trained model.
    boost = 1 if config.model.init else min(max(math.sqrt(paper_steps / steps), 1), MAX_LR_BOOST)
    rate, factor = rate * boost / slowdown, HEAD_LR_FACTOR * slowdown
    if config.model.head == "detail":
        head_rate = DETAIL_RATES[config.optim.kind] * (DETAIL_TUNING if config.model.init else 1)
        rate = head_rate / HEAD_LR_FACTOR if config.model.frozen_encoder else rate
        given = config.optim.lr != AUTO and not config.model.frozen_encoder
        factor = max(round(head_rate / (config.optim.lr if given else rate)), 1)
    gap = min(max(-(-steps // FEW_EVALUATIONS), MIN_EVALUATION_GAP), EVALUATION_GAP)
    return {
        "optim.lr": rate,
        "optim.head_lr_factor": float(factor),
        "train.groups": config.train.workers,
        "train.evaluate_every": max(steps // EVALUATIONS, gap),
        "tcr.interval": min(TCR_INTERVAL, -(-(steps - config.source_steps) // TCR_PASSES)),
    }


def _from_data(config: Config, datasets: dict[str, Dataset]) -> Settings:
    width, height = config.data.crop
    source = datasets.get("data.source")
    teacher_crop = config.data.crop
    if config.strong_view.enabled:
        frame = fitted_size(*typical_size(datasets["data.target"]), config.data.target_size)
        teacher_crop = (max(frame[0], 32), max(frame[1], 32))
    return {
        "data.teacher_crop": teacher_crop,
        "rare_class.uniform_share": 0.1,
        "rare_class.min_pixels": 0,
        "rare_class.min_crop_pixels": round(RARE_CROP_SHARE * width * height),
        "feature_distance.classes": _small_classes(source) if source else [],
        "pseudo.margins": [0.0] * 4,
        "pseudo.margins_of": "frame",
        "strong_view.scale": [0.75, 1.25],
        "mic.patch": round(cell_size(config.model.token_size))
        if config.model.frozen_encoder
        else height // 16,
        "mic.images": "target",
        "tcr.classes": None,
        "tcr.companions": [],
    }


def _small_classes(source: Dataset) -> list[str]:
    """Things are told from stuff by size: they cover no more than an even share of the pixels."""
    pixels = np.array(source.manifest.class_pixels)
    small = pixels <= pixels[pixels > 0].mean()
    return [name for name, keep in zip(source.manifest.classes, small, strict=True) if keep]
