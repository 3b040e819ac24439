"""A Ray cluster of several nodes on this machine, on loopback only, until Ctrl-C.

    python cluster/local.py [--nodes 3] [--cpus 1] [--autoscale]

The head has no CPU for training, as in the other files here. Each node has a cache of its own.
"""

import argparse
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

START_SECONDS, IDLE_SECONDS = 120, 30
# It starts nodes on this machine. Ray's wheel lacks the file that its short name needs.
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
FAKE_HEAD_ID = "f" * 51 + "00000"
# As ray.cluster_utils starts a node, but in a process of its own, with its own environment.
NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address
options = json.loads(sys.argv[1])
node = Node(RayParams(**options), head="gcs_address" not in options)
if node.head:  # A job looks here for its cluster, should the machine run several.
    write_ray_address(node.gcs_address, node.get_temp_dir_path())
signal.pause()
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError(f"{process.args!r} did not start:\n{log.read_text()[-3000:]}")


class LocalCluster:
    def __init__(self, folder: Path, environment: Mapping[str, str] = os.environ) -> None:
        self.folder, self.environment = folder, environment
        self.port, self.dashboard_port = free_port(), free_port()
        self.nodes: list[subprocess.Popen[bytes]] = []
        # What a command needs in order to join.
        self.variables = {
            "RAY_ADDRESS": f"127.0.0.1:{self.port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, keeps Ray on 127.0.0.1.
        }

    def start_head(self, variables: Mapping[str, str] = {}, **options: Any) -> None:
        head = {"gcs_server_port": self.port, "temp_dir": f"{self.folder}/ray", "no_monitor": True}
        head |= {"include_dashboard": True, "dashboard_port": self.dashboard_port}
        self._start(head | {"num_cpus": 0} | options, dict(variables))

    def start_autoscaling_head(
        self, node: dict[str, int], most: int, cpus: int = 0, version: int = 2, **options: Any
    ) -> None:
        """Ray's autoscaler adds up to `most` nodes with these resources, and ends idle ones."""
        provider = {"type": "external", "module": PROVIDER, "gcs_address": f"127.0.0.1:{self.port}"}
        provider |= {"use_node_id_as_ip": True, "launch_multiple": version == 2}
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        kinds = {
            "ray.head.default": {"resources": {"CPU": cpus}, "max_workers": 0},
            "worker": {"resources": node | {"object_store_memory": 2**28}, "max_workers": most},
        }
        config = {
            "cluster_name": "local",
            "provider": provider,
            "auth": {},
            "max_workers": most,
            "idle_timeout_minutes": IDLE_SECONDS / 60,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                name: kind | {"node_config": {}, "min_workers": 0} for name, kind in kinds.items()
            },
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        stages = "initialization", "setup", "head_setup", "worker_setup", "worker_start_ray"
        config |= {f"{stage}_commands": [] for stage in stages}
        (file := self.folder / "autoscaling.json").write_text(json.dumps(config))
        variables = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": str(version - 1),
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_ID,
        }
        options |= {"num_cpus": cpus, "no_monitor": False, "autoscaling_config": str(file)}
        self.start_head(variables, **options)

    def add_node(self, cpus: int = 1, **variables: str) -> subprocess.Popen[bytes]:
        return self._start({"gcs_address": f"127.0.0.1:{self.port}", "num_cpus": cpus}, variables)

    def _start(self, options: dict[str, Any], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        home = self.folder / f"node{len(self.nodes)}"
        home.mkdir(parents=True)
        # With this file in its HOME, the head does not probe cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        programs = Path(sys.executable).parent
        own = {
            "HOME": str(home),
            "RAYSEGDA_CACHE": str(home / "cache"),
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_worker_niceness": "0",
            "RAY_idle_worker_killing_time_threshold_ms": "900000",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        kept = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            "AWS_SHARED_CREDENTIALS_FILE": str(Path.home() / ".aws/credentials"),
        }
        port = free_port()
        options |= {"node_ip_address": "127.0.0.1", "node_manager_port": port}
        options |= {"min_worker_port": 0, "max_worker_port": 0, "object_store_memory": 2**29}
        options |= {"dashboard_agent_listen_port": free_port()}
        with (home / "log").open("wb") as log:
            node = subprocess.Popen(
                [sys.executable, "-c", NODE, json.dumps(options)],
                cwd=home,
                env=kept | dict(self.environment) | self.variables | own | variables,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.nodes.append(node)
        wait_for_port(port, node, home / "log")
        return node

    def close(self) -> None:
        """Ends these nodes alone. `ray stop` would end every Ray on the machine."""
        for node in reversed(self.nodes):
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
            node.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3, help="the head included")
    parser.add_argument("--cpus", type=int, default=1, help="of each other node")
    parser.add_argument("--autoscale", action="store_true", help="start those only on demand")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="rsd-") as folder, suppress(KeyboardInterrupt):
        cluster = LocalCluster(Path(folder))
        try:
            if options.autoscale:
                cluster.start_autoscaling_head({"CPU": options.cpus}, options.nodes - 1)
            else:
                cluster.start_head()
                for _ in range(options.nodes - 1):
                    cluster.add_node(options.cpus)
            settings = Path(folder, "env")
            pairs = (f"export {k}={shlex.quote(v)}\n" for k, v in cluster.variables.items())
            settings.write_text("".join(pairs))
            print(f"In another shell: source {settings}")
            print(
                f"For --detach, then: export RAY_ADDRESS=http://127.0.0.1:{cluster.dashboard_port}"
            )
            sys.stdout.flush()
            cluster.nodes[0].wait()
        finally:
            cluster.close()


if __name__ == "__main__":
    main()
