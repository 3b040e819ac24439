"""Settling and checking a run on the driver, before Ray starts."""

import sys
from collections.abc import Sequence
from pathlib import Path

from cachetools import TTLCache, cached

from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings, as_settings, build
from raysegda.config.schema import Config
from raysegda.config.types import AUTO
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.runs.resolve import resolve
from raysegda.runs.summary import summary
from raysegda.storage.files import MLFLOW_SCHEMES, copy_file
from raysegda.storage.paths import locate
from raysegda.tracking.home import local_model


def experiment_for(config: Config, run: RunDirectory, out: Path) -> Experiment:
    """Resolve `config`, and refuse it if `run` holds something else."""
    settings = as_settings(config)
    try:
        begun = run.has_begun()
    except OSError as error:
        raise InputError(f"Cannot read {out}: {error}. Check --out and your access.") from error
    for key, given in config.given_models.items():
        model = local_model(given)
        if given.startswith(MLFLOW_SCHEMES) or model != locate(given):
            # Only the driver has what was fetched or converted, and every node sees `out`.
            shared = out / "inputs" / model.name
            if not shared.exists():
                copy_file(model, shared)
            model = shared
        settings[key] = str(model)
    earlier = run.experiment() if begun else None
    if not earlier and (first := _first_begun(out)):
        # A sweep's trials must match, also where another machine or release continues it.
        earlier = run.experiment() if run.exists() else None
        settings |= _as_in(first, settings) if first.automatic is None and not earlier else {}
    experiment = resolve(build(Config, settings), earlier)
    run.check(experiment)
    return experiment


def _as_in(first: Experiment, settings: Settings) -> Settings:
    """What `laptop` and `auto` stood for when `first` began, as far as that has changed since."""
    then = as_settings(first.config)
    keys = ["rare_class.min_pixels", *["model.encoder"] * bool(settings["plan.minutes"])]
    if settings["model.encoder"] in (AUTO, then["model.encoder"]):
        keys += ["model.mean", "model.std"]
    return {key: then[key] for key in keys if settings[key] == AUTO}


@cached(TTLCache(1, ttl=2))  # Each trial of a sweep asks, one after the other.
def _first_begun(out: Path) -> Experiment | None:
    runs = (RunDirectory(path) for path in sorted((out / "trials").glob("*")))
    return next((run.experiment() for run in runs if run.has_begun()), None)


def check_inputs(experiments: Sequence[Experiment]) -> None:
    if experiments:
        # Imported late, so that a finished run returns without loading torch.
        from raysegda.runs import preflight

        preflight.check_inputs(experiments)
        lines = [line for experiment in experiments for line in summary(experiment)]
        print(*dict.fromkeys(lines), sep="\n", end="\n" * bool(lines), file=sys.stderr)
