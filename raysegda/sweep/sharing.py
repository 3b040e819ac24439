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
from raysegda.config.onset import idle_steps
from raysegda.config.rules import why_unused
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.storage.files import read_json, write_json
from raysegda.storage.paths import locate
from raysegda.storage.provenance import code_version
from raysegda.tracking.store import home

# A shorter prefix saves less than its checkpoint costs.
MIN_PREFIX_SHARE = 0.02


@cache
def _software() -> list[str]:
    return [code_version(), *map(version, ("torch", "timm"))]


def run_key(experiment: Experiment, steps: int | None = None) -> str:
    """Equal for runs that are provably the same, in full or for their first `steps`."""
    config = experiment.config
    acting = {
        key: float(value) if type(value) is int else value
        for key, value in experiment.identity().items()
        if not why_unused(config, key) and (steps is None or idle_steps(config, key) < steps)
    }
    content = json.dumps([acting, experiment.classes, steps, _software()], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def shared_prefixes(
    experiments: Mapping[str, Experiment], keys: list[str]
) -> dict[str, dict[int, str]]:
    """For each run, the steps at which another run parts from it, with the key of that prefix."""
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


def offer(run: RunDirectory) -> None:
    """Let later sweeps find a run that has been trained to its end."""
    if (result := run.result()) and run.model.exists() and run.code_versions() == [code_version()]:
        with suppress(OSError):
            entry = {"path": str(run.path), "weights_sha256": result.weights_sha256}
            write_json(_entry(run.experiment()), entry)


def reuse(run: RunDirectory) -> bool:
    """Copy an equal, finished run into `run`, if one is still where it was."""
    experiment = run.experiment()
    with suppress(OSError, InputError):
        entry = read_json(_entry(experiment))
        other = RunDirectory(locate(entry["path"]))
        result = other.result()
        unchanged = result and result.weights_sha256 == entry["weights_sha256"]
        if (
            unchanged
            and other.model.exists()
            and run_key(other.experiment()) == run_key(experiment)
        ):
            run.adopt_result(other)
            return True
    return False
