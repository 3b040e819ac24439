"""The files in cluster/, and what decides a launch, without a cluster."""

import os
import shlex
import subprocess

import pytest
from helpers import REPOSITORY
from ray.autoscaler._private.util import validate_config

from raysegda import api, jobs
from raysegda.cli.options import configs_and_overrides
from raysegda.config.loading import read_yaml
from raysegda.errors import InputError
from raysegda.storage.cache import SIZE_VARIABLE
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
    overrides = configs_and_overrides(words[3 : words.index("--out")])[1]
    assert api.plan_sweep(words[2], overrides).trials


def test_pods_have_room_for_their_cache():
    spec = read_yaml(CLUSTER / "kuberay/raycluster.yaml")["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        cache = next(int(v["value"]) for v in container["env"] if v["name"] == SIZE_VARIABLE)
        for amounts in container["resources"].values():
            assert int(amounts["ephemeral-storage"].removesuffix("Gi")) >= 1.5 * cache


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
