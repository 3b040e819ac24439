"""The files of one run. Workers write them; the driver, reports and MLflow only read them."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML

from raysegda.config.experiment import Experiment, refuse_differences
from raysegda.config.loading import validate
from raysegda.config.migration import upgraded
from raysegda.config.schema import Config
from raysegda.storage.files import (
    MODEL_FILE,
    append_bytes,
    check_version,
    copy_file,
    read_json,
    refuse_overwriting,
    write_bytes,
    write_json,
    write_text,
)
from raysegda.storage.provenance import code_version

FORMAT_VERSION = 2
RUN_FILE, SWEEP_FILE, RESULT_FILE = "run.json", "sweep.json", "result.json"

Status = Literal["pending", "unfinished", "finished", "stopped", "failed"]
OVER = ("finished", "stopped")


@dataclass(frozen=True)
class Record:
    """A line of metrics.jsonl, written after `step` steps."""

    step: int
    time: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Decision:
    """ASHA's decision at a rung."""

    step: int
    score: float  # the mean over the setting's seeds
    go_on: bool


@dataclass(frozen=True)
class Inheritance:
    """The steps that a run took over from an equal one."""

    steps: int = 0
    whole: bool = False
    mlflow_run_id: str | None = None


@dataclass(frozen=True)
class Result:
    """The content of result.json."""

    steps: int
    miou: float | None
    iou: dict[str, float | None] | None
    weights_sha256: str
    mlflow_run_id: str | None


@dataclass(frozen=True)
class Progress:
    status: Status
    steps: int
    miou: float | None  # the latest; final only if finished
    rate: float | None  # steps per second


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.checkpoints = self.path / "checkpoints"
        self.panels = self.path / "panels"
        self.predictions = self.path / "predictions.png"
        self.model = self.path / MODEL_FILE
        self.config = self.path / "config.yaml"
        self.tallies = self.path / "tallies.json"
        self.error = self.path / "error.txt"
        self._run = self.path / RUN_FILE
        self._result = self.path / RESULT_FILE
        self._metrics = self.path / "metrics.jsonl"
        self._progress = self.path / "progress.json"
        self._inheritance = self.path / "inherited.json"
        self._decisions = self.path / "verdicts"

    def exists(self) -> bool:
        return self._run.exists()

    def has_begun(self) -> bool:
        """Until then there is nothing to lose, and the command may be corrected."""
        return self.exists() and bool(self.records() or self.saved_steps() or self.result())

    def code_versions(self) -> list[str]:
        """Of each command that may have trained it."""
        return self._content()["code_versions"] if self.has_begun() else []

    def check(self, experiment: Experiment) -> None:
        """Refuse unless the directory is free or holds this same experiment."""
        if self.has_begun():
            refuse_differences(self.path, self.experiment().identity(), experiment.identity())
        elif not self.exists():
            ours = [self.checkpoints, self.panels, self.predictions, self.model, self.config]
            ours += [self.tallies, self.error, self._result, self._metrics, self._progress]
            refuse_overwriting(self.path, [SWEEP_FILE, *(path.name for path in ours)])

    def claim(self, experiment: Experiment, mlflow_run_id: str | None = None) -> None:
        self.check(experiment)
        config = experiment.config.model_dump(mode="json")
        versions = self.code_versions() + (
            [] if self.result() else [code_version(*experiment.config.plugins)]
        )
        content = {
            "format_version": FORMAT_VERSION,
            "code_versions": list(dict.fromkeys(versions)),
            "config": config,
            "classes": experiment.classes,
            "fingerprints": experiment.fingerprints,
            "init_run_id": experiment.init_run_id,
            "automatic": experiment.automatic,
            "seen_val": experiment.seen_val,
            "mlflow_run_id": mlflow_run_id,
        }
        write_json(self._run, content)
        YAML(pure=True).dump(config, text := StringIO())
        write_text(self.config, text.getvalue())
        self.error.unlink(missing_ok=True)
        self._progress.unlink(missing_ok=True)
        if result := self.result():
            self.finish(result.steps, result.miou, result.iou, result.weights_sha256)

    def _content(self) -> dict[str, Any]:
        content = read_json(self._run)
        check_version(content, FORMAT_VERSION, self._run)
        return content

    def experiment(self) -> Experiment:
        content = self._content()
        config = validate(Config, upgraded(content["config"]), str(self._run))
        return Experiment(
            config,
            content["classes"],
            content["fingerprints"],
            content["init_run_id"],
            content.get("seen_val", 0),
            content.get("automatic"),
        )

    def mlflow_run_id(self) -> str | None:
        return self._content()["mlflow_run_id"] if self.exists() else None

    def records(self) -> list[Record]:
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else [b""]
        # The last piece is empty, or a line still being written.
        return [Record(**json.loads(line)) for line in lines[:-1]]

    def append(self, record: Record) -> None:
        append_bytes(self._metrics, _line(record).encode())

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        for later in self.saved_steps():
            if later > step:
                self.checkpoint_at(later).unlink()
        write_text(self._metrics, "".join(_line(r) for r in self.records() if r.step <= step))

    def note_progress(self, step: int, rate: float | None) -> None:
        write_bytes(self._progress, json.dumps({"step": step, "rate": rate}).encode(), False)

    def decisions(self) -> dict[int, Decision]:
        decisions = [Decision(**read_json(path)) for path in sorted(self._decisions.glob("*.json"))]
        return {decision.step: decision for decision in decisions}

    def add_decision(self, decision: Decision) -> None:
        write_json(self._decisions / f"{decision.step:09d}.json", asdict(decision))

    def finish(
        self, steps: int, miou: float | None, iou: dict[str, float | None] | None, sha256: str
    ) -> None:
        write_json(self._result, asdict(Result(steps, miou, iou, sha256, self.mlflow_run_id())))

    def result(self) -> Result | None:
        return Result(**read_json(self._result)) if self._result.exists() else None

    def curve(self, metric: str = "val/miou") -> dict[int, float]:
        return {r.step: r.metrics[metric] for r in self.records() if metric in r.metrics}

    def final_metrics(self) -> dict[str, float]:
        records = self.records()
        return records[-1].metrics if records else {}

    def progress(self) -> Progress:
        if result := self.result():
            return Progress("finished", result.steps, result.miou, None)
        records = self.records()
        logged = records[-1].step if records else 0
        latest = next(
            (m for r in reversed(records) if (m := r.metrics.get("val/miou")) is not None), None
        )
        if any(not decision.go_on for decision in self.decisions().values()):
            return Progress("stopped", logged, latest, None)
        started = self._progress.exists()
        progress: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):  # It is not kept safe from a power cut.
            progress = json.loads(self._progress.read_bytes()) if started else {}
        status: Status = "failed" if self.error.exists() else "unfinished" if started else "pending"
        return Progress(status, max(progress.get("step", 0), logged), latest, progress.get("rate"))

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}.safetensors"

    def saved_steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.checkpoints.glob("step-*.safetensors"))

    def saved_step(self) -> int:
        return max(self.saved_steps(), default=0)

    def drop_checkpoints(self, keep: int = 0) -> None:
        """Also removes what a killed worker left half-written."""
        for step in self.saved_steps()[: -keep or None]:
            self.checkpoint_at(step).unlink()
        for path in self.checkpoints.glob(".*"):
            path.unlink()

    def inheritance(self) -> Inheritance:
        path = self._inheritance
        return Inheritance(**read_json(path)) if path.exists() else Inheritance()

    def adopt_checkpoint(self, other: "RunDirectory") -> None:
        """Go on from the newest checkpoint of a run that is the same up to there."""
        step = other.saved_step()
        write_text(self._metrics, "".join(_line(r) for r in other.records() if r.step <= step))
        write_json(self._inheritance, asdict(Inheritance(step)))
        copy_file(other.checkpoint_at(step), self.checkpoint_at(step))

    def adopt_result(self, other: "RunDirectory") -> None:
        result = other.result()
        assert result is not None
        write_bytes(self._metrics, other._metrics.read_bytes())
        for file in (other.model, other.predictions, other.tallies):
            if file.exists():
                copy_file(file, self.path / file.name)
        for panel in other.panels.glob("*.png"):
            copy_file(panel, self.panels / panel.name)
        write_json(self._inheritance, asdict(Inheritance(result.steps, True, result.mlflow_run_id)))
        self.finish(result.steps, result.miou, result.iou, result.weights_sha256)


def _line(record: Record) -> str:
    return json.dumps(asdict(record)) + "\n"
