"""Training one run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.runs.directory import Result
    from raysegda.tracking.registry import Registration
from raysegda.api.arguments import PathLike


@dataclass(frozen=True)
class TrainOutcome:
    result: Result
    registration: Registration | None
    caveats: Sequence[str] = ()  # what the score hides, such as a class that is never predicted


def train(
    configs: PathLike | Sequence[PathLike],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    register: str | None = None,
) -> TrainOutcome:
    """Train one run in `out`, or continue it.

    `configs` are presets or YAML files; later ones win. `overrides` maps dotted keys to values.
    `register` names the MLflow model that the result becomes a version of.
    """
    from raysegda.config.loading import load_config
    from raysegda.config.rules import check_combination

    config = load_config([configs] if isinstance(configs, PathLike) else configs, overrides)
    check_combination(config)

    from raysegda.runs.caveats import caveats
    from raysegda.runs.directory import RunDirectory
    from raysegda.runtime.launch import run_training

    run = RunDirectory(locate(out))
    return TrainOutcome(*run_training(config, run, register), caveats(run))
