"""Running `train` or `sweep` as a Ray job, which outlives the machine that submitted it."""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raysegda.config.loading import PRESETS, parse_overrides, with_bases
from raysegda.errors import InputError
from raysegda.storage.files import DETACHED, MLFLOW_SCHEMES
from raysegda.storage.paths import locate
from raysegda.sweep.file import bases_of_rows, packaged

FILE_KEYS = (
    "data.source",
    "data.labelled",
    "data.target",
    "data.val",
    "data.root",
    "model.init",
    "model.pretrained",
    "teacher.model",
)
# Anyone who can open the dashboard reads a job's environment, so keys are never sent along.
FORWARDED = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME")
STOP_SECONDS = 60


@contextmanager
def _client() -> Iterator[Any]:
    address = os.environ.get("RAY_ADDRESS", "")
    if not address.startswith(("http://", "https://")):
        raise InputError("Set RAY_ADDRESS to the cluster's dashboard, as in http://127.0.0.1:8265.")
    try:
        from ray.job_submission import JobSubmissionClient

        yield JobSubmissionClient(address)
    except Exception as error:  # Ray raises import, HTTP, authentication and plain errors.
        raise InputError(
            f"Ray's job server at {address} did not do that: {str(error).strip()}\nCheck the job's "
            "id, RAY_ADDRESS and RAY_AUTH_TOKEN, and that raysegda[cluster] is installed."
        ) from error


def submit(
    command: str, configs: Sequence[str], overrides: Sequence[str], options: Sequence[str]
) -> str:
    """Send the YAML files along, and return the job's id. `options` begin with --out DIR."""
    pairs = (override.partition("=") for override in overrides)
    _check_location(options[1])
    for key, _, text in (pair for pair in pairs if pair[0] in FILE_KEYS):
        listed = parse_overrides([f"{key}={text}"])[key]
        for location in listed if isinstance(listed, list) else [text]:
            _check_location(str(location))
    variables = {name: os.environ[name] for name in FORWARDED if os.environ.get(name)}
    for name, value in variables.items():
        if re.search(r"://[^/]*@", value):
            raise InputError(
                f"{name} holds a password, which the dashboard would show. Give the cluster "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead."
            )
    variables |= {DETACHED: "1", "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
    with tempfile.TemporaryDirectory() as folder:
        sent = [_packed(config, Path(), Path(folder)) for config in configs]
        entrypoint = shlex.join(["python", "-m", "raysegda", command, *sent, *overrides, *options])
        environment: dict[str, Any] = {"env_vars": variables}
        if any(Path(folder).iterdir()):
            environment["working_dir"] = folder
            # Ray deletes and unpacks that folder again for each further node on the same machine.
            entrypoint = f'own=$(mktemp -d) && cp -R . "$own" && cd "$own" && exec {entrypoint}'
        with _client() as client:
            return client.submit_job(entrypoint=entrypoint, runtime_env=environment)


def _check_location(location: str) -> None:
    if "://" in location:
        locate(location)
        return
    is_word = location.lower() in ("", "null", "true", "false")
    if not is_word and not location.startswith(("/", "source:", *MLFLOW_SCHEMES)):
        raise InputError(
            f"A job cannot use {location}, which is relative to this machine. Give an absolute "
            "path on a shared disk, or a URI."
        )


def _packed(config: str, beside: Path, folder: Path) -> str:
    """Copy a file, and those that it builds on, below `folder` under their absolute paths."""
    if (PRESETS / f"{config}.yaml").is_file() or packaged(config):
        return config
    *bases, (file, content) = with_bases([config], beside).items()
    for path in [*dict(bases), *with_bases(bases_of_rows(content), file.parent), file]:
        copy = folder / "files" / path.relative_to(path.anchor)
        if path.parent != PRESETS.resolve():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return str(copy.relative_to(folder))


def status(job: str) -> str:
    """PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED."""
    with _client() as client:
        return str(client.get_job_status(job))


def logs(job: str) -> str:
    with _client() as client:
        return client.get_job_logs(job)


def stop(job: str) -> bool:
    """As by Ctrl-C: submitting the same command continues it. False if it had ended already."""
    with _client() as client:
        return client.stop_job(job)
