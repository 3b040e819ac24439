"""Checking that every node has the code and sees the files, before any of them trains."""

from collections.abc import Iterable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysegda.config.schema import Config
from raysegda.data.dataset import MANIFEST
from raysegda.errors import refuse
from raysegda.storage.locks import LOCK_FILE
from raysegda.storage.paths import locate
from raysegda.storage.provenance import code_version

ANSWER_SECONDS = 40


def check_nodes(out: str, configs: Iterable[Config]) -> None:
    """Nodes that come up later are not checked."""
    files = {str(locate(out) / LOCK_FILE), *files_read(configs)}
    here, probe = ray.get_runtime_context().get_node_id(), ray.remote(node_problems)
    asked = {
        probe.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote(sorted(files), code_version()): f"{node['NodeName']} ({node['NodeID'][:6]})"
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")
    }
    if not asked:
        return
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=ANSWER_SECONDS)
    problems = []
    for answer, node in asked.items():
        try:
            found = ray.get(answer) if answer in answered else ["did not answer in time."]
        except ray.exceptions.RayTaskError as error:
            found = [f"cannot run raysegda ({str(error).splitlines()[-1]}). Install it there."]
        except ray.exceptions.RayError:  # It has left the cluster since.
            found = []
        problems += [f"{node} {problem}" for problem in found]
    refuse(
        "Every node needs this raysegda, and must reach the data and --out on a shared disk or "
        "in an object store, with its own keys:",
        problems,
    )


def files_read(configs: Iterable[Config]) -> set[str]:
    files = set()
    for config in configs:
        files |= {str(locate(location) / MANIFEST) for location in config.data.locations.values()}
        models = *config.given_models.values(), config.model.pretrained
        files |= {model for model in models if isinstance(model, str)}
    return files


def node_problems(files: list[str], version: str) -> list[str]:
    if code_version() != version:
        return [f"has raysegda {code_version()}, not {version}."]
    try:
        return [f"does not see {file}." for file in files if not locate(file).exists()]
    except OSError as error:
        return [f"cannot reach the storage: {error}"]
