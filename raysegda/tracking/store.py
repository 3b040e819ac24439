"""Which MLflow store is in use."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlparse

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from raysegda.errors import InputError
from raysegda.storage.files import DETACHED
from raysegda.storage.retry import patiently

DEFAULT_EXPERIMENT = "raysegda"
THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
OUTAGE_SIGNS = (
    r"Max retries exceeded|Connection (aborted|refused|reset)|timed out|database is locked"
)


def home() -> Path:
    return Path(os.environ.get("RAYSEGDA_HOME") or "runs").expanduser().resolve()


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def _is_outage(error: Exception) -> bool:
    return bool(re.search(OUTAGE_SIGNS, str(error)))


class _Patient:
    """A client whose calls wait for a server that is away."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)
        return lambda *args, **kwargs: patiently(lambda: method(*args, **kwargs), _is_outage)


class Store:
    """MLFLOW_TRACKING_URI, or SQLite under RAYSEGDA_HOME."""

    def __init__(self, create: bool = True) -> None:
        external = os.environ.get("MLFLOW_TRACKING_URI")
        database = home() / "mlflow.db"
        self.uri = external or f"sqlite:///{database}"
        # A tracking server chooses where artifacts go. A database needs to be told.
        self.artifacts = (home() / "artifacts").as_uri() if self.uri.startswith("sqlite") else None
        if not external and not create and not database.exists():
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
                self.client = MlflowClient(self.uri, self.uri)
                if create:
                    self.experiment_id = self._experiment()
        except MlflowException as error:
            raise InputError(
                without_secrets(
                    f"Cannot use the MLflow store {self.uri}: {error.message}\n"
                    "Check MLFLOW_TRACKING_URI, and MLFLOW_TRACKING_USERNAME and _PASSWORD."
                )
            ) from error
        self.client = cast(MlflowClient, _Patient(self.client))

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
        command += ["--artifacts-destination", str(home() / "artifacts")]
        # In the environment, because other users can read a command line and its passwords.
        settings = {"MLFLOW_BACKEND_STORE_URI": self.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "0"}
        with subprocess.Popen(command, env=os.environ | settings, process_group=0) as server:
            try:
                return server.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)
