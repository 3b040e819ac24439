"""A Ray cluster of several nodes on this machine, on loopback only, until Ctrl-C.

    python cluster/local.py [--nodes 3] [--cpus 1]

The head has no CPU for training, as in the other files here. Each node has a cache of its own.
"""

import argparse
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

START_SECONDS = 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError(f"{process.args!r} did not start.")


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

    def start_head(self) -> None:
        head = ["--head", f"--port={self.port}", f"--dashboard-port={self.dashboard_port}"]
        head += [f"--temp-dir={self.folder}/ray", "--disable-usage-stats", "--no-monitor"]
        self._start([*head, "--num-cpus=0", f"--ray-client-server-port={free_port()}"], {})
        wait_for_port(self.dashboard_port, self.nodes[0])

    def add_node(self, cpus: int = 1, **variables: str) -> subprocess.Popen[bytes]:
        return self._start([f"--address=127.0.0.1:{self.port}", f"--num-cpus={cpus}"], variables)

    def _start(self, options: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        home = self.folder / f"node{len(self.nodes)}"
        home.mkdir(parents=True)
        # With this file in its HOME, the head does not probe cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        programs = Path(sys.executable).parent
        own = {
            "HOME": str(home),
            "RAYSEGDA_CACHE": str(home / "cache"),
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        kept = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            "AWS_SHARED_CREDENTIALS_FILE": str(Path.home() / ".aws/credentials"),
        }
        port = free_port()
        command = [str(programs / "ray"), "start", "--block", "--node-ip-address=127.0.0.1"]
        command += [f"--node-manager-port={port}", "--min-worker-port=0", "--max-worker-port=0"]
        command += [
            f"--dashboard-agent-listen-port={free_port()}",
            f"--object-store-memory={2**29}",
        ]
        with (home / "log").open("wb") as log:
            node = subprocess.Popen(
                [*command, *options],
                cwd=home,
                env=kept | dict(self.environment) | self.variables | own | variables,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.nodes.append(node)
        wait_for_port(port, node)
        return node

    def close(self) -> None:
        """Ends these nodes alone. `ray stop` would end every Ray on the machine."""
        for node in reversed(self.nodes):
            node.terminate()
            with suppress(subprocess.TimeoutExpired):
                node.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3, help="the head included")
    parser.add_argument("--cpus", type=int, default=1, help="of each other node")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="rsd-") as folder, suppress(KeyboardInterrupt):
        cluster = LocalCluster(Path(folder))
        try:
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
