"""Registering models, the alias `champion`, and fetching registered weights."""

import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.store.artifact.utils.models import get_model_name_and_version
from mlflow.types import Schema, TensorSpec

from raysegda.config.criteria import DEFAULT_LABEL_FREE, metric_of
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.storage.files import MLFLOW_SCHEMES, MODEL_FILE, atomic, file_sha256, on_disk
from raysegda.storage.paths import locate
from raysegda.storage.provenance import PACKAGE, code_version
from raysegda.tracking.store import Store, home

ALIAS = "champion"
# What the layers below `tracking` import. The model carries raysegda's own source.
REQUIREMENTS = (
    *(
        "filelock",
        "huggingface-hub",
        "mlflow",
        "numpy",
        "pyarrow",
        "opencv-python-headless",
        "pillow",
    ),
    *("pydantic", "safetensors", "timm", "torch"),
)
SIGNATURE = ModelSignature(
    Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))]),
    Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))]),
)


@dataclass(frozen=True)
class Registration:
    name: str
    version: int
    champion_version: int


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise InputError(
            f"--register: {name!r} cannot be part of a models:/ URI. "
            "Use up to 128 letters, digits, dots, dashes and underscores."
        )


def register(
    store: Store, run: RunDirectory, name: str, chosen_by: str, criterion: str = "miou"
) -> Registration:
    """Add the run's model as a version of `name`, unless it is one already."""
    client, result, experiment = store.client, run.result(), run.experiment()
    assert result is not None and result.mlflow_run_id is not None
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = list(client.search_model_versions(f"name = '{name}'"))
    mine = next((v for v in versions if v.run_id == result.mlflow_run_id), None)
    if mine is None:
        tags = {
            "weights_sha256": result.weights_sha256,
            "chosen_by": chosen_by,
            "code_version": code_version(),
        }
        if result.miou is not None:
            tags |= {"miou": repr(result.miou), "val": experiment.fingerprints["data.val"]}
        free = DEFAULT_LABEL_FREE if criterion == "miou" else criterion
        if (score := run.final_metrics().get(metric_of(free))) is not None:
            scored_on = (
                experiment.fingerprints.get(f"data.{role}") for role in ("source", "target")
            )
            tags |= {
                "label_free": repr(score),
                "label_free_by": " ".join([free, *filter(None, scored_on)]),
            }
        source = _upload(store, run, result.mlflow_run_id, experiment.classes)
        mine = client.create_model_version(name, source, result.mlflow_run_id, tags)
        versions.append(mine)
    champion = client.get_registered_model(name).aliases.get(ALIAS)
    # Judged once, so that repeating an old command does not move the alias back.
    if "judged" not in mine.tags:
        holder = next((v for v in versions if str(v.version) == str(champion)), None)
        if holder is None or _deserves_alias(mine, holder, versions):
            client.set_registered_model_alias(name, ALIAS, champion := mine.version)
        client.set_model_version_tag(name, mine.version, "judged", "true")
    return Registration(name, int(mine.version), int(champion or 0))


def _deserves_alias(new: ModelVersion, holder: ModelVersion, versions: list[ModelVersion]) -> bool:
    """Scores compare only on the same data. Without labels, none beats a score with labels."""
    score, basis = ("miou", "val") if "miou" in new.tags else ("label_free", "label_free_by")
    if score != "miou" and ("miou" in holder.tags or float(new.tags.get(score, 1)) == 0):
        return False
    rivals = [v for v in versions if v is not new and v.tags.get(basis) == new.tags.get(basis, "")]
    return all(float(new.tags[score]) > float(rival.tags[score]) for rival in rivals)


def _upload(store: Store, run: RunDirectory, run_id: str, classes: list[str]) -> str:
    # MLflow's warnings here are advice on inferring the signature, which is given.
    with (
        tempfile.TemporaryDirectory() as folder,
        on_disk(run.model) as weights,
        warnings.catch_warnings(record=True),
    ):
        path = Path(folder, "model")
        mlflow.pyfunc.save_model(
            path,
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"weights": str(weights)},
            code_paths=[str(PACKAGE)],
            signature=SIGNATURE,
            # A local label such as +cu130 exists only on the index it came from.
            pip_requirements=[f"{r}=={version(r).partition('+')[0]}" for r in REQUIREMENTS],
            metadata={"classes": classes},
        )
        store.client.log_artifacts(run_id, str(path), "model")
    return f"{store.client.get_run(run_id).info.artifact_uri}/model"


def local_model(model: str) -> Path:
    return fetch_weights(model) if model.startswith(MLFLOW_SCHEMES) else locate(model)


def fetch_weights(uri: str) -> Path:
    """The weights file of a `models:/` or `runs:/` URI. None of the model's code is run."""
    store = Store(create=False)
    try:
        with tempfile.TemporaryDirectory() as folder:
            mlflow.artifacts.download_artifacts(
                _location(store, uri), dst_path=folder, tracking_uri=store.uri
            )
            fetched = next(Path(folder).rglob(MODEL_FILE), None)
            if fetched is None:
                raise InputError(f"{uri} is not a raysegda model: it has no {MODEL_FILE}.")
            kept = home() / "downloads" / f"{file_sha256(fetched)}.safetensors"
            if not kept.exists():
                with atomic(kept) as partial:
                    shutil.move(fetched, partial)
            return kept
    except (MlflowException, OSError) as error:
        known = ", ".join(model.name for model in store.client.search_registered_models())
        raise InputError(
            f"Cannot fetch {uri}: {error}\nThe registered models are: {known or 'none'}."
        ) from error


def _location(store: Store, uri: str) -> str:
    """MLflow's downloader looks `models:/` up in the default registry, whichever it is given."""
    if not uri.startswith("models:/"):
        return uri
    return store.client.get_model_version_download_uri(
        *get_model_name_and_version(store.client, uri)
    )
