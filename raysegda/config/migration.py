"""Reading the settings that version 1 of the run and model formats stored."""

from collections.abc import Mapping
from typing import Any

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# What the keys that version 2 added stood for until then.
ADDED: dict[str, dict[str, Any]] = {
    "data": {"source_images": None, "target_images": None, "oversample": 0.0},
    "model": {"tune": "all", "token_size": 16, "detail_stride": 2, "bands": [1, 2, 3], **IMAGENET},
    "loss": {"dice": 0.0, "balance": 0.0},
    "teacher": {"start": 0.0},
    "mix": {"token_dropout": 0.0},
    "pseudo": {"floor": 0.0, "negative_threshold": None},
    "source": {"scale": [1.0, 1.0], "greyscale": 0.0},
    "prn": {"revision": 1},
}


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **{name: added | config.get(name, {}) for name, added in ADDED.items()}}
