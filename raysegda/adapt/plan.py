"""The sweep that `adapt` runs: a baseline and the adapted recipe, with steps to fit the budget."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysegda.config.experiment import Experiment, refuse_differences
from raysegda.config.loading import Settings, as_settings, load_config
from raysegda.config.types import AUTO
from raysegda.runs.budget import OVERHEAD_SECONDS, Budget
from raysegda.runs.planning import SELF_TRAINING_STEPS
from raysegda.runs.resolve import describe_model, resolve
from raysegda.runs.summary import summary
from raysegda.storage.files import check_version, read_json
from raysegda.storage.outputs import Outputs
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.spec import Sweep, load_sweep
from raysegda.tracking.home import local_model

FORMAT_VERSION = 1
PLAN_FILE = "plan.json"
CPU_MINUTES, GPU_MINUTES = 5.0, 20.0
# What depends on the machine or the budget. The other `auto` values follow from these and the data.
SAVED_KEYS = (
    *("plan.minutes", "train.steps", "model.encoder", "model.head", "model.tune"),
    *("model.token_size", "model.detail_stride", "data.source_size", "data.target_size"),
    *("data.source_images", "data.target_images"),
)
MIN_STEPS, MAX_STEPS = 100, 40_000
OVERRUN = 1.25
# Without source labels a student drifts. This makes the teacher the mean of all students so far.
SLOW_MOMENTUM = 0.999


@dataclass(frozen=True)
class Recipe:
    method: str
    baseline: str
    cost: float  # of a step, in steps on the source alone with all cores
    concurrent: int | None = None
    max_steps: int = MAX_STEPS


# Two trials share the cores, and the adapted one takes the longer.
WITH_SOURCE = Recipe("self-training", "no-target", 3.4)
# Its baseline takes a single step, so the other trial gets all the cores.
SOURCE_FREE = Recipe("dtst", "unadapted", 10, concurrent=1)
# On a frozen encoder, DT-ST's whole frames take several times as long, and gain less.
SOURCE_FREE_FROZEN = Recipe("source-free", "unadapted", 3, 1, SELF_TRAINING_STEPS)


@dataclass(frozen=True)
class AdaptationPlan:
    sweep: Sweep
    settings: Settings  # of SAVED_KEYS
    lines: list[str]  # for people
    warnings: list[str]  # the last of those

    def save(self, out: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "settings": self.settings}
        outputs = Outputs(out)
        outputs.check([PLAN_FILE])
        outputs.write(PLAN_FILE, json.dumps(content, indent=2) + "\n")


def plan_adaptation(
    given: Mapping[str, Any], options: Mapping[str, Any], out: Path
) -> AdaptationPlan:
    """`given` are the datasets, model.init if there is no source, and the user's overrides.

    `options` are the user's `sweep.` keys.
    """
    recipe, defaults = _recipe(given)
    saved = _saved(out)
    refuse_differences(
        out, {k: saved[k] for k in saved if k in given}, _as_saved(recipe, given, saved)
    )
    settings = defaults | dict(given) | saved
    if "plan.minutes" not in settings:
        gpu = Budget.of(load_config([recipe.method, "laptop"], settings)).gpu
        settings["plan.minutes"] = GPU_MINUTES if gpu else CPU_MINUTES
    experiment = _resolved(recipe, settings)
    if "train.steps" not in settings:
        settings["train.steps"] = _steps(experiment, recipe)
        experiment = _resolved(recipe, settings)
    planned = {key: as_settings(experiment.config)[key] for key in SAVED_KEYS}
    content: Settings = {
        "base": [recipe.method, "laptop"],
        "baseline": recipe.baseline,
        "variants": {recipe.method: {}},
        "concurrent": recipe.concurrent,
    }
    # Only the final models are compared, so nothing is spent on scoring them earlier.
    once = {"train.evaluate_every": planned["train.steps"]}
    sweep = load_sweep(content, once | settings | planned | dict(options), name="adapt")
    lines = [
        *summary(experiment),
        f"Trials: the unadapted baseline, and {recipe.method}.",
    ]
    fixed, each = _costs(experiment, recipe)
    minutes = (OVERHEAD_SECONDS + fixed + each * planned["train.steps"]) / 60
    overrun = f"With these settings it will take about {minutes:,.0f} minutes, over the budget."
    notes = [overrun] * (minutes > OVERRUN * settings["plan.minutes"] + 1)
    return AdaptationPlan(sweep, planned, lines + notes, notes)


def _recipe(given: Mapping[str, Any]) -> tuple[Recipe, Settings]:
    if given.get("data.source"):
        return WITH_SOURCE, {}
    start = describe_model(local_model(given["model.init"]))[0]
    # A baseline that saw smaller frames or windows would not be the model that the user has.
    own = {"data.target_size": start.frame_size, "data.crop": start.window or AUTO}
    if start.architecture.tune == "none":
        return SOURCE_FREE_FROZEN, own | {"teacher.momentum": SLOW_MOMENTUM}
    return SOURCE_FREE, own


def _saved(out: Path) -> Settings:
    """Until a trial has begun there is nothing to lose, and the command may be corrected."""
    file, directory = out / PLAN_FILE, SweepDirectory(out)
    trials = (directory.trial(path.name) for path in (out / "trials").glob("*"))
    if not (file.exists() and any(trial.has_begun() for trial in trials)):
        return {}
    content = read_json(file)
    check_version(content, FORMAT_VERSION, file)
    return content["settings"]


def _as_saved(recipe: Recipe, given: Mapping[str, Any], saved: Settings) -> Settings:
    """The user's values of saved keys, spelt as they are saved."""
    asked = as_settings(load_config([recipe.method, "laptop"], given))
    return {key: asked[key] for key in saved if key in given}


def _resolved(recipe: Recipe, settings: Settings) -> Experiment:
    init = settings.get("model.init")
    located = {"model.init": local_model(init)} if init else {}
    return resolve(load_config([recipe.method, "laptop"], settings | located))


def _costs(experiment: Experiment, recipe: Recipe) -> tuple[float, float]:
    """The seconds of the encoder's work, and of a step of every trial."""
    config, budget = experiment.config, Budget.of(experiment.config)
    step = budget.step_seconds(config, len(experiment.classes))
    return budget.encoding_seconds(config), recipe.cost * step


def _steps(experiment: Experiment, recipe: Recipe) -> int:
    """As many as fit beside the encoder's work, rounded to fifties."""
    fixed, each = _costs(experiment, recipe)
    steps = (Budget.of(experiment.config).seconds - fixed) / each
    return min(max(50 * round(steps / 50), MIN_STEPS), recipe.max_steps)
