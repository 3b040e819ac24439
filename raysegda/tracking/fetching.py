"""Downloading the weights of a model in MLflow."""

import shutil
import tempfile
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.utils.models import get_model_name_and_version

from raysegda.errors import InputError
from raysegda.storage.files import MODEL_FILE, atomic, file_sha256
from raysegda.tracking.store import Store


def fetch_weights(store: Store, uri: str, folder: Path) -> Path:
    """The weights file of a `models:/` or `runs:/` URI. None of the model's code is run."""
    try:
        with tempfile.TemporaryDirectory() as download:
            mlflow.artifacts.download_artifacts(
                _location(store, uri), dst_path=download, tracking_uri=store.uri
            )
            fetched = next(Path(download).rglob(MODEL_FILE), None)
            if fetched is None:
                raise InputError(f"{uri} is not a raysegda model: it has no {MODEL_FILE}.")
            kept = folder / f"{file_sha256(fetched)}.safetensors"
            if not kept.exists():
                with atomic(kept) as partial:
                    shutil.move(fetched, partial)
            return kept
    except (MlflowException, OSError) as error:
        known = ", ".join(store.model_names()) or "none"
        raise InputError(
            f"Cannot fetch {uri}: {error}\nThe registered models are: {known}."
        ) from error


def _location(store: Store, uri: str) -> str:
    """MLflow's downloader looks `models:/` up in the default registry, whichever it is given."""
    if not uri.startswith("models:/"):
        return uri
    return store.client.get_model_version_download_uri(
        *get_model_name_and_version(store.client, uri)
    )
