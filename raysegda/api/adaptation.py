"""From two folders to the best model, and to whether adapting helped."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysegda.api.arguments import PathLike, local
from raysegda.api.datasets import prepare
from raysegda.api.sweeps import SweepOutcome, run_planned
from raysegda.errors import InputError
from raysegda.storage.files import MLFLOW_SCHEMES, MODEL_FILE, copy_file
from raysegda.storage.outputs import Outputs
from raysegda.storage.paths import locate

if TYPE_CHECKING:
    from raysegda.adapt.comparison import Comparison
    from raysegda.adapt.plan import AdaptationPlan
    from raysegda.tracking.registry import Registration

BASELINE = f"baseline/{MODEL_FILE}"
# Of a folder with several splits, the first that it has.
SPLITS = {"source": ("train",), "target": ("train", "test"), "val": ("val", "test")}
SPLITS["labelled"] = ("train",)


@dataclass(frozen=True)
class AdaptOutcome:
    comparison: Comparison
    sweep: SweepOutcome

    @property
    def chosen(self) -> str:
        """Either "adapted" or "baseline"."""
        return self.comparison.chosen

    @property
    def report(self) -> Path:
        return self.sweep.report

    @property
    def registration(self) -> Registration | None:
        return self.sweep.registration


def adapt(
    source: PathLike,
    target: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    classes: PathLike | None = None,
    val: PathLike | None = None,
    labelled: PathLike | None = None,
    minutes: float | None = None,
    register: str | None = None,
) -> AdaptOutcome:
    """Train on `source` with and without adapting to `target`, and keep the better model in `out`.

    `source`, `target`, `val` and `labelled` are folders or prepared datasets. A `source` that is a
    model means source-free adaptation. The target's labels are never read: the adapted model trains
    on those of `labelled`. Those of `val` choose the model; without them a label-free score does.
    `minutes` is the budget that the plan aims at.
    `out` then serves as a model, and `out/baseline` as the unadapted one.
    """
    from raysegda.adapt.comparison import Comparison, choose
    from raysegda.tracking.registry import check_name

    if register is not None:
        check_name(register)
    folder = locate(out)
    settings = _checked(overrides, minutes)
    Outputs(folder).check([BASELINE])
    plan = _plan(source, target, val, labelled, classes, settings, folder / "data", folder)
    plan.save(folder)
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    outcome = run_planned(plan.sweep, out, register, choose)
    assert outcome.state.choice is not None
    comparison = Comparison(**outcome.state.choice.details["comparison"])
    baseline = next(trial for trial in outcome.state.trials if trial.name == comparison.baseline)
    with Outputs(folder).writing(BASELINE) as partial:
        copy_file(baseline.run.model, partial)
    return AdaptOutcome(comparison, outcome)


def plan_adapt(
    source: PathLike,
    target: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: PathLike,
    classes: PathLike | None = None,
    val: PathLike | None = None,
    labelled: PathLike | None = None,
    minutes: float | None = None,
) -> AdaptationPlan:
    """What `adapt` would do. It reads the data, and writes nothing to `out`."""
    settings = _checked(overrides, minutes)
    with tempfile.TemporaryDirectory(prefix="raysegda-") as shards:
        return _plan(source, target, val, labelled, classes, settings, Path(shards), locate(out))


def _checked(overrides: Mapping[str, Any] | None, minutes: float | None) -> dict[str, Any]:
    from raysegda.config.loading import flatten, load_config

    settings = flatten(overrides or {}) | ({} if minutes is None else {"plan.minutes": minutes})
    arguments = {"data.source": "SOURCE", "data.target": "TARGET", "data.val": "--val"}
    arguments["data.labelled"] = "--labelled"
    if key := next((key for key in arguments if key in settings), None):
        raise InputError(f"adapt takes {key} as {arguments[key]}. Leave the key out.")
    load_config([], {k: v for k, v in settings.items() if not k.startswith("sweep.")})
    return settings


def _plan(
    source: PathLike,
    target: PathLike,
    val: PathLike | None,
    labelled: PathLike | None,
    classes: PathLike | None,
    settings: dict[str, Any],
    shards: Path,
    out: Path,
) -> AdaptationPlan:
    from raysegda.adapt.plan import plan_adaptation

    given = {"source": source, "target": target, "val": val, "labelled": labelled}
    if _is_model(source):
        settings = settings | {"model.init": str(given.pop("source"))}
    for role, location in given.items():
        if location is not None:
            dataset = prepared(role, location, shards / role, classes)
            settings = settings | {f"data.{role}": dataset}
    options = {key: value for key, value in settings.items() if key.startswith("sweep.")}
    return plan_adaptation({k: v for k, v in settings.items() if k not in options}, options, out)


def _is_model(source: PathLike) -> bool:
    from raysegda.models.foreign.finding import is_foreign

    if str(source).startswith(MLFLOW_SCHEMES) or is_foreign(str(source)):
        return True
    return locate(source).is_file() or (locate(source) / MODEL_FILE).is_file()


def prepared(role: str, location: PathLike, out: Path, classes: PathLike | None) -> str:
    """Prepared into `out`, unless it is prepared already."""
    from raysegda.data.dataset import MANIFEST

    if (locate(location) / MANIFEST).is_file():
        return str(locate(location))
    unlabelled = role == "target"
    own = None if unlabelled else classes
    try:
        splits = prepare("folder", local(location), str(out), own, unlabelled=unlabelled)
    except InputError as error:
        if not re.search("--(images|labels|valid|threshold)", str(error)):
            raise
        raise InputError(
            f"{error}\nThose are options of `raysegda prepare folder {location} OUT`. Run that, "
            "and give OUT in the folder's place."
        ) from error
    for name in ("", *SPLITS[role]):
        if name in splits:
            return splits[name].location
    raise InputError(
        f"{location} has the splits {', '.join(splits)}, and no {SPLITS[role][0]}. "
        "Give the folder of one split."
    )
