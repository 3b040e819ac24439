"""The files of a sweep: sweep.json, and a run directory for each trial."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from raysegda.config.experiment import refuse_differences
from raysegda.config.loading import Settings, as_settings
from raysegda.errors import InputError, refuse
from raysegda.runs.directory import RESULT_FILE, RUN_FILE, SWEEP_FILE, RunDirectory
from raysegda.storage.files import (
    MODEL_FILE,
    check_version,
    read_json,
    refuse_overwriting,
    write_json,
)
from raysegda.sweep.spec import Setting, Sweep, trial_name
from raysegda.sweep.state import Cell, SweepState, TrialState

FORMAT_VERSION = 1
REPORT_FILE = "report.html"
REPORTS = ("trials.csv", "table.md", "table.csv", "table.tex", REPORT_FILE)
# These may change when a sweep is continued.
FREE_OPTIONS = ("concurrent", "keep_models", "reuse", "samples", "seeds", "select")


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.prefixes = self.path / "prefixes"
        self._file = self.path / SWEEP_FILE

    def trial(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / "trials" / name)

    def continued(self, sweep: Sweep) -> Sweep:
        """`sweep` with the names and the proposals that this directory has for it.

        It may add values, seeds and samples. Each trial's own directory checks the rest.
        """
        if not self._file.exists():
            taken = [RUN_FILE, "trials", "prefixes", MODEL_FILE, RESULT_FILE, *REPORTS]
            refuse_overwriting(self.path, taken)
            return sweep
        content = self._content()
        refuse_differences(self.path, content["search"], _search(sweep))
        saved = [entry for entry in content["settings"] if entry["role"] == "swept"]
        new = {_key(setting.values): setting for setting in sweep.swept}
        seeds, kept, gone, proposals = (
            [c.seed for c in sweep.swept[0].configs],
            [],
            [],
            sweep.proposals,
        )
        for entry in saved:
            setting = new.pop(_key(entry["values"]), None)
            if setting is None and proposals and sweep.file.space.holds(entry["values"]):
                setting, proposals = sweep.setting("", entry["values"]), proposals - 1
            if setting is None:
                gone.append(" ".join(f"{key}={value}" for key, value in entry["values"].items()))
            else:
                kept.append(replace(setting, name=entry["name"]))
            gone += [f"seed={seed}" for seed in entry["seeds"] if seed not in seeds]
        heading = f"{self.path} holds a different sweep. Choose another --out, or restore these:"
        refuse(heading, list(dict.fromkeys(gone)))
        added = [replace(s, name=f"{n:03d}") for n, s in enumerate(new.values(), len(saved))]
        others = [setting for setting in sweep.planned if setting.role != "swept"]
        return Sweep(sweep.file, [*others, *kept, *added], proposals)

    def describe(
        self, sweep: Sweep, settings: list[Setting], tracking: Settings, whole: bool
    ) -> None:
        """`whole` says that the datasets are the benchmark's in full, as the paper's were."""
        published = sweep.file.layout.published
        entries = [
            {
                "name": setting.name,
                "role": setting.role,
                "values": setting.values,
                "seeds": [config.seed for config in setting.configs],
                "published": sweep.published(setting) if whole else None,
            }
            for setting in settings
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "name": sweep.file.path.stem,
            "search": _search(sweep),
            "notes": sweep.notes,
            "published_in": published and published.source,
            "settings": entries,
        }
        write_json(self._file, content | tracking)

    def mlflow_run_id(self) -> str | None:
        return self._content()["mlflow_run_id"] if self._file.exists() else None

    def state(self) -> SweepState:
        content = self._content()
        search, cells = content["search"], []
        for entry in content["settings"]:
            names = {seed: trial_name(entry["name"], seed) for seed in entry["seeds"]}
            trials = [TrialState.read(name, seed, self.trial(name)) for seed, name in names.items()]
            title = (
                f"baseline ({search['baseline']})" if entry["role"] == "baseline" else entry["name"]
            )
            cells.append(Cell(title, entry["role"], entry["values"], trials, entry["published"]))
        about = (content[key] for key in ("name", "notes", "published_in", "mlflow_url"))
        return SweepState(cells, search["space keys"], search["criterion"], *about)

    def _content(self) -> dict[str, Any]:
        if not self._file.exists():
            raise InputError(f"{self.path} has no {SWEEP_FILE}. Give the --out of a sweep.")
        content = read_json(self._file)
        check_version(content, FORMAT_VERSION, self._file)
        return content


def _key(values: Settings) -> str:
    return repr(sorted(values.items()))


def _search(sweep: Sweep) -> Settings:
    options = {k: v for k, v in as_settings(sweep.options).items() if k not in FREE_OPTIONS}
    return options | {"criterion": sweep.criterion, "space keys": sweep.keys}
