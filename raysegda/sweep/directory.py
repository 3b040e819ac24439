"""The files of a sweep: sweep.json, and a run directory for each trial."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raysegda.config.experiment import refuse_differences
from raysegda.config.loading import Settings, as_settings, parse_overrides
from raysegda.errors import InputError, refuse
from raysegda.runs.directory import RESULT_FILE, RUN_FILE, SWEEP_FILE, RunDirectory
from raysegda.storage.files import (
    MODEL_FILE,
    check_version,
    read_json,
    refuse_overwriting,
    write_json,
)
from raysegda.storage.outputs import Outputs
from raysegda.sweep.file import VARIANT
from raysegda.sweep.space import identity
from raysegda.sweep.spec import Setting, Sweep, trial_name
from raysegda.sweep.state import Choice, StoredSetting, SweepState, read_cells

# Version 1 had no `choice`, and no ledger of the files beside it.
FORMAT_VERSION = 2
REPORT_FILE = "report.html"
REPORTS = ("trials.csv", "table.md", "table.csv", "table.tex", REPORT_FILE)
FIGURES = tuple(
    f"figures/{name}.pdf" for name in ("heat-maps", "sensitivity", "curves", "criteria")
)
# These may change when a sweep is continued.
FREE_OPTIONS = ("concurrent", "keep_models", "reuse", "samples", "seeds", "select")


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.prefixes = self.path / "prefixes"
        self._file = self.path / SWEEP_FILE

    def trial(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / "trials" / name)

    def outputs(self) -> Outputs:
        """The reports and the best model. One that the user has edited is not replaced."""
        old = self._content()["format_version"] == 1 and (self.path / REPORTS[0]).exists()
        return Outputs(self.path, from_release=lambda name: old)

    def continued(self, sweep: Sweep) -> Sweep:
        """`sweep` with the names and the proposals that this directory has for it.

        It may add values, seeds and samples. Each trial's own directory checks the rest.
        """
        written = [MODEL_FILE, RESULT_FILE, *REPORTS, *FIGURES]
        if not self._file.exists():
            refuse_overwriting(self.path, [RUN_FILE, "trials", "prefixes", *written])
            return sweep
        refuse_differences(self.path, self.search(), _search(sweep))
        self.outputs().check(written)
        saved = [setting for setting in self.settings() if setting.role == "swept"]
        new = {identity(setting.values): setting for setting in sweep.swept}
        kept, gone, proposals = [], [], sweep.proposals
        for old in saved:
            values = _as_typed(old.values, sweep.file.space.axes.get(VARIANT, []))
            setting = new.pop(identity(values), None)
            if not setting and proposals and sweep.file.space.holds(values):
                setting, proposals = sweep.setting("", values), proposals - 1
            if setting:
                kept.append(replace(setting, name=old.name))
            else:
                gone.append(" ".join(f"{key}={value}" for key, value in values.items()))
            gone += [f"seed={seed}" for seed in old.seeds if seed not in sweep.examples[0].seeds]
        heading = f"{self.path} holds a different sweep. Choose another --out, or restore these:"
        refuse(heading, list(dict.fromkeys(gone)))
        added = [replace(s, name=f"{n:03d}") for n, s in enumerate(new.values(), len(saved))]
        others = [setting for setting in sweep.planned if setting.role != "swept"]
        return replace(sweep, planned=[*others, *kept, *added], proposals=proposals)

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
                "seeds": setting.seeds,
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

    def keep(self, choice: Choice) -> None:
        """Until the sweep is continued."""
        write_json(self._file, self._content() | {"choice": asdict(choice)})

    def search(self) -> Settings:
        return self._content()["search"]

    def stored(
        self, name: str, role: str, values: Settings, seeds: list[int], published: Any = None
    ) -> StoredSetting:
        runs = [self.trial(trial_name(name, seed)) for seed in seeds]
        return StoredSetting(name, role, values, seeds, runs, published)

    def settings(self, name: str | None = None) -> list[StoredSetting]:
        return [self.stored(**e) for e in self._content()["settings"] if name in (None, e["name"])]

    def state(self) -> SweepState:
        content = self._content()
        search, choice = content["search"], content.get("choice")
        cells = [
            replace(c, name=f"baseline ({search['baseline']})") if c.role == "baseline" else c
            for c in read_cells(self.settings())
        ]
        about = [content[key] for key in ("name", "notes", "published_in", "mlflow_url")]
        about.append(choice and Choice(**choice))
        return SweepState(cells, search["space keys"], search["criterion"], *about)

    def _content(self) -> dict[str, Any]:
        if not self._file.exists():
            raise InputError(f"{self.path} has no {SWEEP_FILE}. Give the --out of a sweep.")
        content = read_json(self._file)
        if content.get("format_version") != 1:
            check_version(content, FORMAT_VERSION, self._file)
        return content


def _as_typed(values: Settings, variants: list[str]) -> Settings:
    """Version 1 has the variant 1.10 as 1.1."""
    if values.get(VARIANT) in (None, *variants):
        return values
    words = [name for name in variants if re.fullmatch(r"\w[\w.+-]*", name)]
    typed = {str(parse_overrides([f"seed={name}"])["seed"]): name for name in words}
    return values | {VARIANT: typed.get(values[VARIANT], values[VARIANT])}


def _search(sweep: Sweep) -> Settings:
    options = {k: v for k, v in as_settings(sweep.options).items() if k not in FREE_OPTIONS}
    return options | {"criterion": sweep.criterion, "space keys": sweep.keys}
