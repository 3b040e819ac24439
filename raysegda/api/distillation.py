"""From a large model to a fast one."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from raysegda.api.adaptation import prepared
from raysegda.api.arguments import PathLike
from raysegda.api.training import TrainOutcome, train
from raysegda.errors import InputError
from raysegda.storage.paths import locate

ARGUMENTS = {"teacher.model": "MODEL", "data.target": "IMAGES", "data.val": "--val"}


def distill(
    model: PathLike,
    images: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    val: PathLike | None = None,
    classes: PathLike | None = None,
    register: str | None = None,
) -> TrainOutcome:
    """Train a small model in `out` on what `model` predicts for `images`, or continue that run.

    `images` is a folder or a prepared dataset, whose labels are never read. `val` has labels, and
    only scores the result; `classes` is its classes file. `overrides` change any setting.
    """
    from raysegda.config.loading import flatten, load_config
    from raysegda.tracking.registry import check_name

    given = flatten(overrides or {})
    if key := next((key for key in ARGUMENTS if key in given), None):
        raise InputError(f"distill takes {key} as {ARGUMENTS[key]}. Leave the key out.")
    load_config(["distill"], given)
    if register is not None:
        check_name(register)

    from raysegda.adapt.distillation import plan_student
    from raysegda.data.dataset import Dataset
    from raysegda.models.trained import TrainedModel
    from raysegda.runs.directory import RunDirectory
    from raysegda.tracking.home import local_model

    run = RunDirectory(locate(out))
    teacher = TrainedModel.load(local_model(str(model)))
    inputs = {"teacher.model": str(model)}
    for role, location in {"target": images, "val": val}.items():
        if location is not None:
            inputs[f"data.{role}"] = prepared(role, location, run.path / "data" / role, classes)
    planned, warnings = plan_student(teacher, Dataset(inputs["data.target"]))
    del teacher
    settings = planned | inputs | given
    config = load_config(["distill"], settings)
    size = "×".join(map(str, config.data.target_size or ["the images' own size"]))
    count = config.data.target_images
    line = f"Student: {config.model.encoder} at {size}, {config.train.steps:,} steps"
    print(
        line + (f" on {count:,} of the images." if count else "."),
        *warnings,
        sep="\n",
        file=sys.stderr,
    )
    return train("distill", settings, out=out, register=register)
