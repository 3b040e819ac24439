"""The folder of the default MLflow store, and of downloaded models. Needs no MLflow."""

import os
from pathlib import Path

from raysegda.models.foreign.finding import is_foreign
from raysegda.storage.files import MLFLOW_SCHEMES
from raysegda.storage.paths import locate


def home() -> Path:
    return Path(os.environ.get("RAYSEGDA_HOME") or "runs").expanduser().resolve()


def local_model(model: str) -> Path:
    """A MODEL argument as a path. A URI is downloaded, another library's model converted."""
    if not model.startswith(MLFLOW_SCHEMES):
        if not is_foreign(model):
            return locate(model)
        from raysegda.models.foreign.conversion import converted  # It loads torch.

        return converted(model)
    # Imported late, as MLflow takes seconds to load.
    from raysegda.tracking.fetching import fetch_weights
    from raysegda.tracking.store import Store

    return fetch_weights(Store(create=False), model, home() / "downloads")
