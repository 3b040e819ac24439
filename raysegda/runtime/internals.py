"""All that touches Ray's private parts, each with its reason. Check it when Ray is upgraded."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import ray
from ray._private import node, ray_constants, services, utils, worker
from ray.experimental.internal_kv import internal_kv_get_gcs_client


class AutoscalerReport(NamedTuple):
    stamp: float  # changes with each of its rounds
    growing: bool
    refused: int  # placement groups for which it can add no node. Only version 2 says.


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Ray and Tune take many of their settings only from here."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def private_daemons() -> Iterator[None]:
    """What `ray.init` has no option for."""
    replacements: list[tuple[Any, str, Any]] = [
        # Ray would listen on the outward interface.
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, it probes cloud metadata addresses.
        (node.Node, "start_api_server", lambda *_, **__: None),
        # An autoscaler with nothing to scale.
        (node.Node, "start_monitor", lambda _: None),
        # The node's agent then leaves out the parts that serve the dashboard.
        (utils, "get_dashboard_dependency_error", ImportError),
        # A signal to the whole process group, as from `timeout`, would end the daemons, and Ray
        # would then end this process before it has closed its runs. They still die with it.
        (services, "ConsolePopen", partial(services.ConsolePopen, process_group=0)),
    ]
    with ExitStack() as stack:
        stack.enter_context(environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
        for owner, name, value in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def started_here() -> bool:
    """Whether this process started the cluster, which is then this one machine."""
    return bool(worker._global_node and worker._global_node.head)


def autoscaler_report() -> AutoscalerReport | None:
    """None if nothing can add nodes. Ray's public calls tell only of the nodes that are up."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore

    gcs = internal_kv_get_gcs_client()
    if status := gcs.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None):
        status = json.loads(status)  # Version 1, which on a fixed cluster invents node types.
        report = status.get("autoscaler_report", {})
        if any(re.fullmatch(r"node_[0-9a-f]{56}", kind) for kind in report.get("active_nodes", [])):
            return None
        growing = report.get("pending_nodes") or report.get("pending_launches")
        return AutoscalerReport(status["time"], bool(growing), 0)
    reply = GetClusterStatusReply.FromString(gcs.get_cluster_status())
    if not any(state.instance_id for state in reply.cluster_resource_state.node_states):
        return None
    state = reply.autoscaling_state
    return AutoscalerReport(
        state.last_seen_cluster_resource_state_version,
        bool(state.pending_instances or state.pending_instance_requests),
        len(state.infeasible_gang_resource_requests),
    )


def start_shared_actors() -> None:
    """Ray Data pins its statistics to the first node that reads, which then never scales down.

    Ray Train would start the coordinator only later, and wait for it.
    """
    from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()


def torch_config(workers: int) -> Any:
    """Workers on one node meet in a file, as torch's TCP store listens on every interface."""
    from ray.train import BackendConfig
    from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend

    if workers == 1:  # No process group, and so a controller that starts without torch.
        return type("Alone", (BackendConfig,), {"backend": "none"})()

    class Backend(_TorchBackend):
        def on_start(self, group: Any, config: Any) -> None:
            if len({member.metadata.node_id for member in group.get_workers()}) > 1:
                return super().on_start(group, config)
            file = Path(group.execute_single(0, tempfile.gettempdir), f"raysegda-{uuid4()}")
            join = _setup_torch_process_group, config.backend
            start = group.execute_single_async
            ray.get([start(rank, *join, rank, workers, file.as_uri()) for rank in range(workers)])
            return None

    return type("Config", (TorchConfig,), {"backend_cls": Backend})()


def torch_trainer(may_restart: Callable[[str | None], bool], *given: Any, **options: Any) -> Any:
    """`may_restart` is asked before each retry, with the error, or None if there was no room.

    Ray Train has no public way to end a trainer that waits for nodes, or is not in the main thread.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.controller.state import ReschedulingState, RestartingState

    # The first needs the dashboard, and without one delays the end by 12 s. The second starts a
    # process for `datasets=`, which we do not use.
    unwanted = "PlacementGroupCleanerCallback", "DatasetsCallback"

    class Restarts(ControllerCallback):
        def after_controller_state_update(self, previous: Any, state: Any) -> None:
            if isinstance(state, ReschedulingState | RestartingState):
                error = state.training_failed_error
                cause = getattr(error, "controller_failure", None)
                no_room = isinstance(cause, WorkerGroupStartupTimeoutError)
                if not may_restart(None if no_room else str(error).strip()):
                    raise RuntimeError(error)

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [*(c for c in callbacks if type(c).__name__ not in unwanted), Restarts()]

    return Trainer(*given, **options)
