"""Registering models, and the alias `champion`."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from raysegda.config.criteria import DEFAULT_LABEL_FREE, LABEL_FREE, metric_of
from raysegda.errors import InputError
from raysegda.runs.caveats import caveats
from raysegda.runs.directory import RunDirectory
from raysegda.storage.provenance import code_version
from raysegda.tracking.packaging import package
from raysegda.tracking.store import MAX_TAG_LENGTH, Store, without_secrets

ALIAS = "champion"


@dataclass(frozen=True)
class Registration:
    name: str
    version: int
    champion_version: int
    reason: str = ""  # why it took the alias, or did not


def check_name(name: str) -> None:
    """Refuse now what would fail after training: the name, or a registry of its own."""
    if not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise InputError(
            f"--register: {name!r} cannot be part of a models:/ URI. "
            "Use up to 128 letters, digits, dots, dashes and underscores."
        )
    if os.environ.get("MLFLOW_REGISTRY_URI"):
        Store(create=False).model_names()


def register(
    store: Store, run: RunDirectory, name: str, chosen_by: str, criterion: str = "miou"
) -> Registration:
    """Add the run's model as a version of `name`, unless it is one already."""
    client, result, experiment = store.client, run.result(), run.experiment()
    assert result is not None and result.mlflow_run_id is not None
    run_id = result.mlflow_run_id
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = client.search_model_versions(f"name = '{name}'")
    mine = next((version for version in versions if version.run_id == run_id), None)
    if mine is None:
        with tempfile.TemporaryDirectory() as folder:
            store.upload(run_id, package(run.model, experiment.classes, Path(folder)))
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        warning = " ".join(caveats(run))[:MAX_TAG_LENGTH]
        tags = _tags(run, criterion) | {"chosen_by": chosen_by}
        tags |= {"caveats": warning} if warning else {}
        mine = client.create_model_version(name, source, run_id, tags, description=warning or None)
    champion = client.get_registered_model(name).aliases.get(ALIAS)
    reason = mine.tags.get("champion_reason", "")
    # Judged once, so that repeating an old command does not move the alias back.
    if "judged" not in mine.tags:
        wins = champion is None
        if champion is not None and int(champion) != int(mine.version):
            # Imported late, so that a finished run returns without loading torch.
            from raysegda.tracking.champion import challenge

            holder: ModelVersion = client.get_model_version(name, champion)
            decision = challenge(store, holder, mine, experiment, result, criterion)
            wins, reason = decision.wins, without_secrets(decision.reason)[:MAX_TAG_LENGTH]
            client.set_model_version_tag(name, mine.version, "champion_reason", reason)
        if wins:
            client.set_registered_model_alias(name, ALIAS, champion := mine.version)
        client.set_model_version_tag(name, mine.version, "judged", "true")
    return Registration(name, int(mine.version), int(champion or 0), reason)


def _tags(run: RunDirectory, criterion: str) -> dict[str, str]:
    result, experiment = run.result(), run.experiment()
    assert result is not None
    tags = {"weights_sha256": result.weights_sha256, "code_version": code_version()}
    if result.miou is not None:
        tags |= {"miou": repr(result.miou), "val": experiment.fingerprints["data.val"]}
        tags["held_out"] = "false" if experiment.seen_val else "true"
    free = criterion if criterion in LABEL_FREE else DEFAULT_LABEL_FREE
    if (score := run.final_metrics().get(metric_of(free))) is not None:
        scored_on = (experiment.fingerprints.get(f"data.{role}") for role in ("source", "target"))
        tags["label_free"] = repr(score)
        tags["label_free_by"] = " ".join([free, *filter(None, scored_on)])
    return tags


def promote(store: Store, name: str, version: int) -> None:
    check_name(name)
    try:
        store.client.set_registered_model_alias(name, ALIAS, str(version))
    except MlflowException as error:
        raise InputError(
            f"Cannot promote version {version} of {name}: {error.message}\n"
            f"The registered models are: {', '.join(store.model_names()) or 'none'}."
        ) from error
