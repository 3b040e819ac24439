"""MLflow runs that mirror run directories."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from raysegda.config.experiment import OPERATIONAL_KEYS, Experiment
from raysegda.config.loading import as_settings
from raysegda.errors import InputError
from raysegda.runs.caveats import caveats
from raysegda.runs.collapse import collapse_warning
from raysegda.runs.directory import OVER, RunDirectory, Status
from raysegda.storage.provenance import code_version
from raysegda.tracking.store import MAX_TAG_LENGTH, Store, without_secrets

MLFLOW_STATUS = {
    "pending": "SCHEDULED",
    "unfinished": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "interrupted": "KILLED",
    "failed": "FAILED",
}


def metric_key(name: str) -> str:
    """Class names are the user's text, and MLflow allows few characters in keys."""
    if re.fullmatch(r"[\w-]+([ /][\w-]+)*", name) and len(name) <= 200:
        return name
    readable = re.sub(r"[^\w-]+", "_", name)[:200]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class TrackedRun:
    """An MLflow run, continued if `run_id` is in this store and created otherwise."""

    def __init__(
        self, store: Store, run_id: str | None, name: str, parent: "TrackedRun | None" = None
    ) -> None:
        self.store, self.client = store, store.client
        run = self._existing(run_id)
        if run is None:
            tags = {"mlflow.parentRunId": parent.id} if parent else {}
            run = self.client.create_run(store.experiment_id, tags=tags, run_name=name)
        self.id: str = run.info.run_id
        self.tags: dict[str, str] = dict(run.data.tags)
        self._params = set(run.data.params)

    def _existing(self, run_id: str | None) -> Any:
        try:
            run = self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def describe(self, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """Parameters keep their first value, as MLflow requires. Tags take the latest."""
        new = [Param(key, _text(value)) for key, value in params.items() if key not in self._params]
        texts = {key: _text(value) for key, value in tags.items()}
        self.client.log_batch(self.id, params=new, tags=[RunTag(*tag) for tag in texts.items()])
        self._params |= params.keys()
        self.tags |= texts

    def attach(self, file: Path, folder: str | None = None) -> None:
        self.store.upload(self.id, file, folder)

    def set_status(self, status: Status | str) -> None:
        if self.tags.get("raysegda.status") == status:
            return
        if status in ("pending", "unfinished"):
            self.client.update_run(self.id, MLFLOW_STATUS[status])
        else:
            self.client.set_terminated(self.id, MLFLOW_STATUS[status])
        self.describe({}, {"raysegda.status": status})


def _text(value: Any) -> str:
    return without_secrets(str(value))[:MAX_TAG_LENGTH]


def _datasets(experiment: Experiment) -> list[DatasetInput]:
    locations, inputs = experiment.config.data.locations, []
    for key, fingerprint in experiment.fingerprints.items():
        if key.startswith("data."):
            location, role = _text(locations[key]), key.removeprefix("data.")
            kind = location.partition("://")[0] if "://" in location else "local"
            name = f"{role}: {location.rpartition('/')[2]}"
            dataset = Dataset(name, fingerprint[:32], kind, json.dumps({"uri": location}))
            context = "evaluation" if role == "val" else "training"
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    return inputs


class MirroredRun(TrackedRun):
    """Claims a run directory for an experiment, and copies what appears in it to MLflow."""

    def __init__(
        self,
        store: Store,
        directory: RunDirectory,
        experiment: Experiment,
        parent: TrackedRun | None = None,
    ) -> None:
        # MLflow's parameters cannot change, so a corrected command gets a new run.
        same = directory.exists() and directory.experiment().identity() == experiment.identity()
        earlier = directory.mlflow_run_id()
        super().__init__(store, earlier if same else None, directory.path.name, parent)
        self.directory, self.experiment = directory, experiment
        directory.claim(experiment, self.id)
        replaced = None if same else self._existing(earlier)
        if replaced and replaced.info.status == MLFLOW_STATUS["pending"]:
            self.client.delete_run(replaced.info.run_id)  # It is empty, and would wait for ever.
        self._closed = False
        self._logged: int | None = None
        self._panels: set[Path] = set()
        if self.tags.get("raysegda.status") in OVER:
            return
        settings = as_settings(experiment.config)
        tags = {f"fingerprint.{key}": value for key, value in experiment.fingerprints.items()}
        if experiment.init_run_id:
            tags["init_run_id"] = experiment.init_run_id
        tags |= {key: settings[key] for key in OPERATIONAL_KEYS}
        self.describe(settings, {**tags, "code_version": code_version()})
        self.client.log_inputs(self.id, _datasets(experiment))
        try:
            self.attach(directory.config)
        except InputError:
            self.set_status("failed")
            raise

    def sync(self) -> None:
        if self._closed or self.tags.get("raysegda.status") in OVER:
            return
        # Read first: whatever a run wrote before it ended is then certain to be copied below.
        progress = self.directory.progress()
        if self.tags.get("raysegda.status") == progress.status != "unfinished":
            return
        if progress.status != "pending":
            self._copy_metrics()
        for panel in sorted(set(self.directory.panels.glob("*.png")) - self._panels):
            self.attach(panel, "panels")
            self._panels.add(panel)
        if progress.status == "finished" and self.directory.predictions.exists():
            self.attach(self.directory.predictions)
        if progress.status == "finished" and (found := caveats(self.directory)):
            self.describe({}, {"caveats": " ".join(found)})
        if progress.status == "failed":
            self.describe({}, {"error": self.directory.error.read_bytes().decode()})
        if (inherited := self.directory.inheritance()).steps and "inherited_steps" not in self.tags:
            origin = {"reused_from": inherited.mlflow_run_id} if inherited.whole else {}
            self.describe({}, {"inherited_steps": inherited.steps} | origin)
        self.set_status(progress.status)

    def close(self) -> None:
        """Leave no run waiting or running once its command is over."""
        self.sync()
        if self.tags.get("raysegda.status") in ("pending", "unfinished"):
            self.set_status("interrupted")
        self._closed = True

    def _copy_metrics(self) -> None:
        if self._logged is None:
            # Asked of the store, so that steps taken again after a kill are not logged twice.
            history = self.client.get_metric_history(self.id, "lr")
            self._logged = max((point.step for point in history), default=-1)
        logged = self._logged
        records = [record for record in self.directory.records() if record.step > logged]
        if records:
            metrics = [
                Metric(metric_key(name), value, int(record.time * 1000), record.step)
                for record in records
                for name, value in record.metrics.items()
            ]
            self.client.log_batch(self.id, metrics)
            self._logged = records[-1].step
            if warning := collapse_warning(self.directory):
                self.describe({}, {"warning": warning})
