"""Checking the MLflow store."""

import os
import tempfile
from pathlib import Path

from raysegda.doctor.findings import Check
from raysegda.errors import RaysegdaError
from raysegda.runtime.internals import environment
from raysegda.tracking.home import home
from raysegda.tracking.store import Store, without_secrets

# A run waits for minutes for a server that is away.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}


def check_tracking() -> Check:
    """Stores a file in a run of its own, which it then deletes."""
    try:
        with environment(IMPATIENT), tempfile.TemporaryDirectory(prefix="raysegda-") as folder:
            if os.environ.get("MLFLOW_TRACKING_URI") or (home() / "mlflow.db").exists():
                place = _use_store(Path(folder))
            else:
                # Asking must not leave a store in whichever folder this is.
                above = next(path for path in (home(), *home().parents) if path.exists())
                tempfile.TemporaryFile(dir=above).close()
                with environment({"RAYSEGDA_HOME": folder}):
                    _use_store(Path(folder))
                place = f"A new store in {home()}"
    except RaysegdaError as error:
        return Check("tracking", "failed", str(error))
    except Exception as error:  # Each kind of store raises its own.
        detail = f"{error}\nCheck MLFLOW_TRACKING_URI and RAYSEGDA_HOME."
        return Check("tracking", "failed", without_secrets(detail))
    return Check("tracking", "ok", f"{place} takes runs and files, and has a registry.")


def _use_store(folder: Path) -> str:
    store, file = Store(), folder / "doctor.txt"
    store.model_names()
    file.write_text("raysegda doctor\n")
    run = store.client.create_run(store.experiment_id, run_name="doctor").info.run_id
    try:
        store.upload(run, file)
    finally:
        store.client.delete_run(run)
    return without_secrets(store.uri)
