"""The files in cluster/, and what decides a launch, without a cluster."""

import asyncio
import os
import shlex
import subprocess
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY
from ray.autoscaler._private.util import validate_config
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from raysegda import api, jobs
from raysegda.cli.options import configs_and_overrides
from raysegda.config.loading import read_yaml
from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError
from raysegda.runtime import capacity
from raysegda.runtime.work_queue import MAX_LOSSES, WorkQueue
from raysegda.storage.paths import locate

CLUSTER = REPOSITORY / "cluster"


def test_launcher_file_is_valid_private_and_on_spot_workers():
    config = read_yaml(CLUSTER / "aws.yaml")
    validate_config(config)
    nodes = {name: kind["node_config"] for name, kind in config["available_node_types"].items()}
    assert config["provider"]["use_internal_ips"] and all(
        n["SecurityGroupIds"] for n in nodes.values()
    )
    assert [name for name, node in nodes.items() if "InstanceMarketOptions" in node] == ["gpu"]


def test_rayjob_runs_a_valid_sweep():
    words = shlex.split(read_yaml(CLUSTER / "kuberay/rayjob.yaml")["spec"]["entrypoint"])
    file = REPOSITORY / words[2].removeprefix("/opt/raysegda/")
    assert api.plan_sweep(file, configs_and_overrides(words[3 : words.index("--out")])[1]).trials


def test_slurm_script_starts_a_head_and_workers_and_passes_the_command_on(tmp_path):
    stand_ins = {
        "scontrol": "printf 'n1\\nn2\\nn3\\n'",
        "srun": 'echo "$*" >> started; exec sleep 60',
        "python": '[ "$1" = -c ] && exec echo token\n'
        'until [ "$(wc -l < started)" = 3 ]; do sleep 0.1; done',
        "raysegda": 'echo "$RAY_ADDRESS $RAY_AUTH_MODE $RAY_AUTH_TOKEN $2"; exit 7',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_ID": "12", "SLURM_CPUS_PER_TASK": "4"}
    done = subprocess.run(
        [CLUSTER / "slurm.sh", "sweep", "my file; $(x).yaml"],
        cwd=tmp_path,
        env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert (done.returncode, done.stdout) == (7, "n1:20012 token token my file; $(x).yaml\n")
    started = (tmp_path / "started").read_text()
    assert (started.count("--head --port=20012"), started.count("--address=n1:20012")) == (1, 2)


def test_autoscaler_with_no_worker_up_still_counts_its_gpus(monkeypatch):
    groups = [
        NodeGroupConfig(resources={"CPU": 0}, max_count=1),
        NodeGroupConfig(resources={"CPU": 7, "GPU": 1}, max_count=8),
    ]
    monkeypatch.setattr(
        capacity.state, "get_cluster_config", lambda: ClusterConfig(node_group_configs=groups)
    )
    monkeypatch.setattr(
        capacity, "ray", SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": {}}])
    )
    nodes = capacity.possible_nodes()
    assert capacity.divide(nodes, TrainSettings(workers=2), 36, None) == capacity.Slots(4, 2, 4, 1)
    with pytest.raises(InputError, match="can supply only 8 GPUs"):
        capacity.divide(nodes, TrainSettings(workers=9), 1, None)


def test_board_hands_a_leg_to_a_restarted_crew_but_not_for_ever():
    async def scenario():
        board = WorkQueue(1)
        outcome = asyncio.create_task(board.run("leg"))
        for _ in range(MAX_LOSSES):
            assert await board.take(0) == "leg"
            assert not outcome.done() and await board.lost(0, "gone", final=False)
        assert await outcome == "gone"
        outcome = asyncio.create_task(board.run("next"))
        await asyncio.sleep(0)
        restarts = [await board.lost(0, "no torch", final=False) for _ in range(MAX_LOSSES)]
        assert (restarts[-1], await outcome) == (False, "The workers cannot start: no torch")

    asyncio.run(scenario())


def test_crew_stays_while_the_others_still_wait_for_their_nodes():
    async def scenario():
        board = WorkQueue(8)
        await board.need(1)
        outcome = asyncio.create_task(board.run("leg"))
        assert [await board.take(0), await board.take(1)] == ["leg", "leave"]
        await board.finish(0, None)
        assert await outcome is None

    asyncio.run(scenario())


def test_job_takes_its_files_along_and_no_secret_or_local_path(tmp_path, monkeypatch):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps/s.yaml").write_text("base: [prn, ../mine.yaml]")
    (tmp_path / "mine.yaml").write_text("seed: 5")
    (tmp_path / "sweeps/private.yaml").write_text("key: secret")
    sent = tmp_path / "sent"
    name = jobs._packed(str(tmp_path / "sweeps/s.yaml"), tmp_path, sent)
    assert sorted(path.name for path in sent.rglob("*.yaml")) == ["mine.yaml", "s.yaml"]
    assert api.plan_sweep(sent / name, {"data.val": "v"}).trials[0].config.seed == 5

    with pytest.raises(InputError, match="relative to this machine"):
        jobs.submit("train", ["prn"], ["data.source=shards/day"], ["--out", "s3://b/run"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:hunter2@127.0.0.1:1")
    for leak in (
        lambda: jobs.submit("train", ["prn"], [], ["--out", "/run"]),
        lambda: locate("s3://me:hunter2@b/x"),
    ):
        with pytest.raises(InputError, match="holds a password") as caught:
            leak()
        assert "hunter2" not in str(caught.value)
