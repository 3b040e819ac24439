"""The sweep that `adapt` runs: a baseline and the adapted recipes, with steps to fit the budget."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysegda.config.experiment import Experiment, refuse_differences
from raysegda.config.loading import Settings, as_settings, load_config
from raysegda.runs.budget import Budget
from raysegda.runs.resolve import resolve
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


@dataclass(frozen=True)
class Recipes:
    base: list[str]
    baseline: str
    variants: dict[str, Settings]
    cost: float  # of a step of every trial, in steps on the source alone
    max_steps: int = MAX_STEPS


WITH_SOURCE = Recipes(["self-training", "laptop"], "source-only", {"self-training": {}}, 3.4)
SOURCE_FREE = Recipes(["dtst", "laptop"], "unadapted", {"dtst": {}}, 5.0, 2000)


@dataclass(frozen=True)
class AdaptationPlan:
    sweep: Sweep
    settings: Settings  # of SAVED_KEYS
    lines: list[str]  # for people

    def save(self, out: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "settings": self.settings}
        outputs = Outputs(out)
        outputs.check([PLAN_FILE])
        outputs.write(PLAN_FILE, json.dumps(content, indent=2) + "\n")


def plan_adaptation(given: Mapping[str, Any], out: Path) -> AdaptationPlan:
    """`given` are the datasets, model.init if there is no source, and the user's overrides."""
    recipes = WITH_SOURCE if given.get("data.source") else SOURCE_FREE
    saved = _saved(out)
    refuse_differences(
        out, {k: saved[k] for k in saved if k in given}, _as_saved(recipes, given, saved)
    )
    settings = dict(given) | saved
    if "plan.minutes" not in settings:
        gpu = Budget.of(load_config(recipes.base, settings)).gpu
        settings["plan.minutes"] = GPU_MINUTES if gpu else CPU_MINUTES
    experiment = _resolved(recipes, settings)
    if "train.steps" not in settings:
        settings["train.steps"] = _steps(experiment, recipes)
        experiment = _resolved(recipes, settings)
    planned = {key: as_settings(experiment.config)[key] for key in SAVED_KEYS}
    content = {
        "base": recipes.base,
        "baseline": recipes.baseline,
        "variants": {name: {"settings": own} for name, own in recipes.variants.items()},
    }
    # Only the final models are compared, so nothing is spent on scoring them earlier.
    once = {"train.evaluate_every": planned["train.steps"]}
    sweep = load_sweep(content, once | settings | planned, name="adapt")
    tried = f"Trials: the unadapted baseline, {', '.join(recipes.variants)}."
    return AdaptationPlan(sweep, planned, [*summary(experiment), tried])


def _saved(out: Path) -> Settings:
    """Until a trial has begun there is nothing to lose, and the command may be corrected."""
    file, directory = out / PLAN_FILE, SweepDirectory(out)
    trials = (directory.trial(path.name) for path in (out / "trials").glob("*"))
    if not (file.exists() and any(trial.has_begun() for trial in trials)):
        return {}
    content = read_json(file)
    check_version(content, FORMAT_VERSION, file)
    return content["settings"]


def _as_saved(recipes: Recipes, given: Mapping[str, Any], saved: Settings) -> Settings:
    """The user's values of saved keys, spelt as they are saved."""
    asked = as_settings(load_config(recipes.base, given))
    return {key: asked[key] for key in saved if key in given}


def _resolved(recipes: Recipes, settings: Settings) -> Experiment:
    init = settings.get("model.init")
    located = {"model.init": local_model(init)} if init else {}
    return resolve(load_config(recipes.base, settings | located))


def _steps(experiment: Experiment, recipes: Recipes) -> int:
    """As many as fit beside the encoder's work, rounded to fifties."""
    config = experiment.config
    budget = Budget.of(config)
    left = budget.seconds - budget.encoding_seconds(config)
    steps = left / (recipes.cost * budget.step_seconds(config, len(experiment.classes)))
    return min(max(50 * round(steps / 50), MIN_STEPS), recipes.max_steps)
