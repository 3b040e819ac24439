"""What is examined: a run, or the trials of a sweep, as groups that cost the same."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings, as_settings, build, load_config, read_yaml
from raysegda.config.rules import check_combination
from raysegda.config.schema import Config
from raysegda.data.folder import Choices, read_folder
from raysegda.data.preparation import write_datasets
from raysegda.data.scenes import CLASSES, write_scenes
from raysegda.runs.directory import RunDirectory
from raysegda.runs.preflight import check_inputs
from raysegda.runtime.experiments import experiment_for
from raysegda.runtime.probing import shape_of
from raysegda.sweep.file import Layout, Options, packaged
from raysegda.sweep.spec import Sweep, load_sweep
from raysegda.train.learner import Learner

DEMO = Path(__file__).parents[1] / "demo.yaml"
SWEEP_KEYS = {*Layout.model_fields, *Options.model_fields} - {"base"}
DATA_KEYS = {"source": 16, "target": 16, "val": 8}  # and how many scenes stand in for each
MAX_GROUPS = 12


@dataclass(frozen=True)
class Group:
    experiment: Experiment
    trials: int


@dataclass(frozen=True)
class Subject:
    name: str
    groups: list[Group]  # the largest first
    sweep: Sweep | None
    notes: list[str]

    @property
    def trials(self) -> int:
        return sum(group.trials for group in self.groups)


def read_subject(
    configs: Sequence[str | Path], overrides: Mapping[str, Any], scratch: Path
) -> Subject:
    """Files that it has to make go into `scratch`."""
    name, notes = " ".join(map(str, configs)) or "a small built-in run", []
    if not configs:
        demo = read_yaml(DEMO)
        configs, overrides = demo["base"], demo["settings"] | dict(overrides)
    sweep, trials = _trials(configs, overrides)
    data = trials[0].data
    if not (data.locations or data.benchmark):
        notes.append("No data is given, so a few generated scenes stand in for it.")
        sweep, trials = _trials(configs, {**overrides, **_scenes(scratch)})
    if sweep:
        notes.append("The time is for every trial in full. Early stopping and reuse shorten it.")
    if trials[0].train.workers > 1:
        notes.append("One worker's share is timed, without the exchange of gradients.")

    examples = {_cost_of(config): config for config in reversed(trials)}
    counts = Counter(map(_cost_of, trials)).most_common()
    if rest := sum(count for _, count in counts[MAX_GROUPS:]):
        notes.append(f"{rest:,} trials of rarer sizes are taken to cost what the commonest does.")
        counts = [(counts[0][0], counts[0][1] + rest), *counts[1:MAX_GROUPS]]
    groups = [Group(_resolved(examples[key], sweep, scratch), count) for key, count in counts]
    check_inputs([group.experiment for group in groups])
    return Subject(name, groups, sweep, notes)


def _trials(
    configs: Sequence[str | Path], overrides: Mapping[str, Any]
) -> tuple[Sweep | None, list[Config]]:
    first = Path(configs[0]).expanduser()
    if not (
        packaged(str(configs[0])) or (first.is_file() and SWEEP_KEYS & read_yaml(first).keys())
    ):
        return None, [load_config(configs, overrides)]
    sweep = load_sweep(first, overrides, list(map(str, configs[1:])))
    proposed = [sweep.examples[n % len(sweep.examples)] for n in range(sweep.proposals)]
    return sweep, [config for setting in sweep.planned + proposed for config in setting.configs]


def _cost_of(config: Config) -> str:
    train = config.train
    return repr((shape_of(config), train.steps, train.evaluate_every, config.teacher.start))


def _resolved(config: Config, sweep: Sweep | None, scratch: Path) -> Experiment:
    check_combination(config)
    if sweep and (stage := sweep.source_of(config)):
        # The source model is yet to be trained. An untrained one costs the same.
        file = scratch / f"{stage.name}.safetensors"
        if not file.exists():
            source = _resolved(stage.configs[0], None, scratch)
            model = Learner(source.config, source.classes, torch.device("cpu")).model()
            model.save(file, source.config.model.frozen_norm)
        config = build(Config, as_settings(config) | {"model.init": str(file)})
    return experiment_for(config, RunDirectory(scratch / "run"), scratch)


def _scenes(scratch: Path) -> Settings:
    classes = scratch / "classes.txt"
    classes.write_text("\n".join(CLASSES))
    for role, count in DATA_KEYS.items():
        write_scenes(raw := scratch / "scenes" / role, count, role != "source", labelled=True)
        splits = read_folder(raw, Choices(classes))
        write_datasets(splits, raw, scratch / role, lambda jobs: [job.run() for job in jobs])
    return {f"data.{role}": str(scratch / role) for role in DATA_KEYS}
