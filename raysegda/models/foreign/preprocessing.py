"""How a model's own files say that its images were prepared, as the keys of a card."""

from typing import Any

from raysegda.config.types import MAX_SIDE

PROCESSOR_FILE, ALBUMENTATIONS_FILE = "preprocessor_config.json", "albumentations_config_eval.json"
LONGEST_ASPECT = 4


def from_processor(settings: dict[str, Any]) -> dict[str, Any]:
    """Of one of transformers' image processors."""
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 255
    mean, std = [0.0] * 3, [1.0] * 3
    if settings.get("do_normalize", "image_mean" in settings):
        mean, std = (_each_band(settings[key]) for key in ("image_mean", "image_std"))
    card = _scaled(mean, std, scale) | {"bgr": bool(settings.get("do_flip_channel_order"))}
    size = settings.get("size") if settings.get("do_resize", True) else None
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["width"], size["height"]]
    return card | (_sized(*([size] * 2 if isinstance(size, int) else size)) if size else {})


def from_albumentations(settings: dict[str, Any]) -> dict[str, Any]:
    """Of the transform that segmentation_models.pytorch's own models are saved with."""
    card: dict[str, Any] = {}
    for step in settings["transform"]["transforms"]:
        kind = step["__class_fullname__"].rpartition(".")[2]
        if kind == "Normalize" and step.get("normalization", "standard") == "standard":
            mean, std = _each_band(step["mean"]), _each_band(step["std"])
            card |= _scaled(mean, std, 255 / step["max_pixel_value"])
        elif kind == "Resize":
            card |= _sized(step["width"], step["height"])
        elif kind == "SmallestMaxSize":
            card |= _sized(step["max_size"], step["max_size"])
        elif kind == "LongestMaxSize":
            card |= {"size": step["max_size"]}
    return card


def _each_band(values: float | list[float]) -> list[float]:
    return values if isinstance(values, list) else [values] * 3


def _scaled(mean: list[float], std: list[float], scale: float) -> dict[str, Any]:
    """They apply to pixels from 0 to `scale`, and ours to pixels from 0 to 1."""
    scale = round(scale, 9)
    return {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}


def _sized(width: int, height: int) -> dict[str, Any]:
    """Images keep their shape here, so a square gives the length of the shorter side."""
    longer = min(LONGEST_ASPECT * width, MAX_SIDE) if width == height else width
    return {"size": [longer, height], "window": [width, height]}


READERS = {
    "transformers": (PROCESSOR_FILE, from_processor),
    "smp": (ALBUMENTATIONS_FILE, from_albumentations),
}
