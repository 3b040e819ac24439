"""Checking a machine or a cluster before a run."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raysegda.api.arguments import PathLike
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.doctor.findings import Diagnosis


def doctor(
    configs: PathLike | Sequence[PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    minutes: float = 2,
) -> Diagnosis:
    """Check the devices, storage and tracking store, and time a few steps on each kind of node.

    `configs` and `overrides` are as for `train`, or the first of `configs` is a sweep. Without
    data, generated scenes stand in. Compiling is given up `minutes` after the call.
    What is wrong with the machine does not raise: look at the result's `ok` and its checks.
    """
    if not 0 <= minutes < math.inf:
        raise InputError(f"--minutes is {minutes}. Give a number, or 0 to compile nothing.")
    began = time.monotonic()
    from raysegda.doctor.visit import diagnose

    return diagnose(
        [configs] if isinstance(configs, PathLike) else configs, overrides or {}, began, minutes
    )
