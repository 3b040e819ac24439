"""Paying once: finished runs are reused, and runs that begin alike fork from one checkpoint."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from raysegda.config.experiment import Experiment
from raysegda.config.parts import idle_steps, why_unused
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.storage.files import read_json, write_json
from raysegda.storage.paths import locate
from raysegda.storage.provenance import code_version
from raysegda.tracking.home import home

# A shorter prefix saves less than its checkpoint costs.
MIN_PREFIX_SHARE = 0.02


@cache
def _libraries() -> list[str]:
    return [version("torch"), version("timm")]


def run_key(experiment: Experiment, steps: int | None = None) -> str:
    """Equal for runs that are provably the same, in full or for their first `steps`."""
    config = experiment.config
    acting = {
        key: float(value) if type(value) is int else value
        for key, value in experiment.identity().items()
        if not why_unused(config, key) and (steps is None or idle_steps(config, key) < steps)
    }
    software = code_version(*config.plugins), _libraries()
    content = json.dumps([acting, experiment.classes, steps, software], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def shared_prefixes(experiments: Mapping[str, Experiment]) -> dict[str, dict[int, str]]:
    """For each run, the steps at which another run parts from it, with the key of that prefix."""
    first, *others = [experiment.identity() for experiment in experiments.values()] or [{}]
    keys = {key for other in others for key in first if other.get(key) != first[key]}
    idle = {
        name: {idle_steps(experiment.config, key) for key in keys}
        for name, experiment in experiments.items()
    }
    partings = set().union(*idle.values())
    prefixes = {
        name: {
            step: run_key(experiment, step)
            for step in sorted(partings)
            if MIN_PREFIX_SHARE * experiment.config.train.steps
            <= step
            <= max(idle[name], default=0)
        }
        for name, experiment in experiments.items()
    }
    users = Counter(key for own in prefixes.values() for key in own.values())
    return {n: {s: key for s, key in own.items() if users[key] > 1} for n, own in prefixes.items()}


def _entry(experiment: Experiment) -> Path:
    return home() / "finished" / f"{run_key(experiment)}.json"


def _is_sound(run: RunDirectory) -> bool:
    """Whether it is whole, and this very code took all its steps."""
    code = code_version(*run.experiment().config.plugins)
    return bool(run.result()) and run.model.exists() and run.code_versions() == [code]


def offer(run: RunDirectory) -> None:
    """Let later sweeps find a run that has been trained to its end."""
    if (result := run.result()) and _is_sound(run):
        with suppress(OSError):
            entry = {"path": str(run.path), "weights_sha256": result.weights_sha256}
            write_json(_entry(run.experiment()), entry)


def reuse(run: RunDirectory) -> bool:
    """Copy an equal, finished run into `run`, if one is still where it was."""
    with suppress(OSError, InputError):
        entry = read_json(file := _entry(run.experiment()))
        other = RunDirectory(locate(entry["path"]))
        unchanged = (result := other.result()) and result.weights_sha256 == entry["weights_sha256"]
        if unchanged and _is_sound(other) and _entry(other.experiment()) == file:
            run.adopt_result(other)
            return True
    return False
