"""Which MLflow store is in use."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlparse

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import URL

from raysegda.errors import InputError
from raysegda.storage.files import DETACHED, on_disk
from raysegda.storage.retry import patiently
from raysegda.tracking.home import home

DEFAULT_EXPERIMENT = "raysegda"
MAX_TAG_LENGTH = 5000
THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
OUTAGE_SIGNS = (
    r"Max retries exceeded|Connection (aborted|refused|reset)|timed out|database is locked"
)


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def _is_outage(error: Exception) -> bool:
    return bool(re.search(OUTAGE_SIGNS, str(error)))


class _Patient:
    """A client whose calls wait for a server that is away."""

    def __init__(self, client: MlflowClient, what: str) -> None:
        self._client, self._what = client, what

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)
        return lambda *args, **kwargs: patiently(
            lambda: method(*args, **kwargs), _is_outage, self._what
        )


class Store:
    """MLFLOW_TRACKING_URI, or SQLite under RAYSEGDA_HOME; and MLFLOW_REGISTRY_URI, or the same."""

    def __init__(self, create: bool = True) -> None:
        external = os.environ.get("MLFLOW_TRACKING_URI")
        database = home() / "mlflow.db"
        # Quoted, as a folder's name may hold ? or %.
        self.uri = external or URL.create("sqlite", database=str(database)).render_as_string()
        self.registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or self.uri
        # A tracking server chooses where artifacts go. A database needs to be told.
        self.artifacts = (home() / "artifacts").as_uri() if self.uri.startswith("sqlite") else None
        if not external and not create and self.registry_uri == self.uri and not database.exists():
            raise InputError(
                f"There is no MLflow store at {database}. Run this where you trained, "
                "or set RAYSEGDA_HOME or MLFLOW_TRACKING_URI."
            )
        if os.environ.get(DETACHED) and not external and not os.environ.get("RAYSEGDA_HOME"):
            raise InputError(
                "A job's own MLflow store would be deleted with it. Set MLFLOW_TRACKING_URI."
            )
        home().mkdir(parents=True, exist_ok=True)
        try:
            # Processes that race to create the database fail.
            with FileLock(home() / ".mlflow.lock"):
                self.client = self._direct = MlflowClient(self.uri, self.registry_uri)
                if create:
                    self.experiment_id = self._experiment()
        except MlflowException as error:
            raise InputError(
                without_secrets(
                    f"Cannot use the MLflow store {self.uri}: {error.message}\n"
                    "Check MLFLOW_TRACKING_URI, and MLFLOW_TRACKING_USERNAME and _PASSWORD."
                )
            ) from error
        places = " or ".join(dict.fromkeys([self.uri, self.registry_uri]))
        self._name = f"MLflow at {without_secrets(places)}"
        self._has_stored_files = False
        self.client = cast(MlflowClient, _Patient(self.client, self._name))

    def upload(self, run_id: str, path: Path, folder: str | None = None) -> None:
        """A file, or a local directory. A server that has stored none yet is not waited for."""

        def is_passing(error: Exception) -> bool:
            refused = re.search(r"too many \d+ error responses", str(error))
            return _is_outage(error) and (self._has_stored_files or not refused)

        with on_disk(path) as local:
            try:
                send = partial(self._direct.log_artifact, run_id, str(local), folder)
                patiently(send, is_passing, self._name)
            except Exception as error:  # Each kind of artifact store raises its own.
                raise InputError(
                    f"MLflow cannot store files: {without_secrets(str(error))}\nStart its server "
                    "with an --artifacts-destination that it can write to, or give this machine "
                    "access to the experiment's store."
                ) from error
        self._has_stored_files = True

    def model_names(self) -> list[str]:
        try:
            return [model.name for model in self._direct.search_registered_models()]
        except Exception as error:  # MLflow passes some of a database's own errors on.
            raise InputError(
                without_secrets(
                    f"Cannot use the MLflow registry {self.registry_uri}: {error}\n"
                    "Check MLFLOW_REGISTRY_URI and MLFLOW_TRACKING_URI."
                )
            ) from error

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
        if existing := self.client.get_experiment_by_name(name):
            return self._usable(existing)
        try:
            self.client.create_experiment(name, self.artifacts)
        except MlflowException as error:  # Another command may create it in the same moment.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._usable(self.client.get_experiment_by_name(name))

    def _usable(self, experiment: Any) -> str:
        server, files = urlparse(self.uri), urlparse(experiment.artifact_location)
        elsewhere = server.scheme.startswith("http") and server.hostname not in THIS_MACHINE
        if elsewhere and files.scheme in ("", "file"):
            raise InputError(
                f"MLflow's experiment {experiment.name} keeps files in the local folder "
                f"{files.path}, so models would stay on this machine. Start the server with "
                "--artifacts-destination, and set MLFLOW_EXPERIMENT_NAME to a new name."
            )
        return experiment.experiment_id

    def runs_url(self) -> str:
        """A run's page is below this: on the server, or where `raysegda ui` serves by default."""
        served = self.uri.startswith("http")
        host = without_secrets(self.uri).rstrip("/") if served else "http://127.0.0.1:5000"
        return f"{host}/#/experiments/{self.experiment_id}/runs"

    def serve_ui(self, port: int) -> int:
        """Until interrupted. Returns the server's exit status."""
        if self.uri.startswith("http"):
            raise InputError(f"That store has its own UI. Open {without_secrets(self.uri)}")
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--workers", "1"]
        command += ["--artifacts-destination", (home() / "artifacts").as_uri()]
        # In the environment, because other users can read a command line and its passwords.
        settings = {"MLFLOW_BACKEND_STORE_URI": self.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "0"}
        if not self.registry_uri.startswith("http"):
            settings["MLFLOW_REGISTRY_STORE_URI"] = self.registry_uri
        with subprocess.Popen(command, env=os.environ | settings, process_group=0) as server:
            try:
                return server.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)
