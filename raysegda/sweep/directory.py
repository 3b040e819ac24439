"""The files of a sweep: sweep.json, and a run directory for each trial."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysegda.config.experiment import refuse_differences
from raysegda.config.loading import Settings, as_settings
from raysegda.engine.run_directory import (
    RESULT_FILE,
    RUN_FILE,
    SWEEP_FILE,
    RunDirectory,
    Standing,
)
from raysegda.errors import InputError
from raysegda.files import MODEL_FILE, check_version, read_json, refuse_overwriting, write_json
from raysegda.sweep.spec import BASELINE, Sweep

FORMAT_VERSION = 1
REPORT_FILE = "report.html"
OUTPUTS = ("trials.csv", "table.md", "table.csv", "table.tex", REPORT_FILE, MODEL_FILE, RESULT_FILE)
CHOSEN_BY = "mIoU on the labels of data.val"


@dataclass(frozen=True)
class TrialState:
    name: str
    values: Settings
    seed: int
    run: RunDirectory
    standing: Standing

    @property
    def is_baseline(self) -> bool:
        return self.name.startswith(BASELINE)


@dataclass(frozen=True)
class SweepState:
    """A sweep as it stands on disk, whether running, broken off or done."""

    name: str
    keys: list[str]
    baseline: str | None
    notes: list[str]
    trials: list[TrialState]

    @property
    def best(self) -> TrialState | None:
        finished = [trial for trial in self.trials if trial.standing.status == "finished"]
        return max(finished, key=lambda trial: trial.standing.miou or 0, default=None)


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._file = self.path / SWEEP_FILE

    def trial(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / "trials" / name)

    def check(self, sweep: Sweep) -> None:
        """Each trial's own directory checks the settings that the trials share."""
        if self._file.exists():
            refuse_differences(self.path, self._content()["search"], _search(sweep))
        else:
            refuse_overwriting(self.path, [RUN_FILE, "trials", *OUTPUTS])

    def claim(self, sweep: Sweep, mlflow_run_id: str) -> None:
        self.check(sweep)
        content = {
            "format_version": FORMAT_VERSION,
            "name": sweep.name,
            "search": _search(sweep),
            "notes": sweep.notes,
            "mlflow_run_id": mlflow_run_id,
            "trials": [
                {"name": trial.name, "values": trial.values, "seed": trial.config.seed}
                for trial in sweep.trials
            ],
        }
        write_json(self._file, content)

    def mlflow_run_id(self) -> str | None:
        return self._content()["mlflow_run_id"] if self._file.exists() else None

    def state(self) -> SweepState:
        content = self._content()
        trials = []
        for trial in content["trials"]:
            run = self.trial(trial["name"])
            trials.append(TrialState(**trial, run=run, standing=run.standing()))
        search = content["search"]
        keys = search["space keys"]
        return SweepState(content["name"], keys, search["baseline"], content["notes"], trials)

    def _content(self) -> dict[str, Any]:
        if not self._file.exists():
            raise InputError(f"{self.path} has no {SWEEP_FILE}. Give the --out of a sweep.")
        content = read_json(self._file)
        check_version(content, FORMAT_VERSION, self._file)
        return content


def _search(sweep: Sweep) -> Settings:
    options = as_settings(sweep.options)
    del options["concurrent"]
    options["seeds"] = list(dict.fromkeys(trial.config.seed for trial in sweep.trials))
    space = {f"space of {key}": values for key, values in sweep.space.items()}
    # The order of the keys decides which trial gets which values.
    return options | space | {"space keys": list(sweep.space)}
