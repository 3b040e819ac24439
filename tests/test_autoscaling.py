"""Ray's real autoscaler, with the provider that starts its nodes on this machine."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep

import psutil
import pytest
import torch
from faults import train_command, workers_below
from helpers import REPOSITORY, as_arguments, command
from local import LocalCluster

from raysegda.runs.directory import RunDirectory

pytestmark = pytest.mark.slow


@contextmanager
def autoscaling(node, most, **options):
    # Short, because Ray's sockets are in it.
    with tempfile.TemporaryDirectory(prefix="rsd-", ignore_cleanup_errors=True) as folder:
        (outside := Path(folder, "outside.log")).touch()
        guard = {"PYTHONPATH": str(REPOSITORY / "tests/guard"), "OUTSIDE_LOG": str(outside)}
        cluster = LocalCluster(Path(folder), os.environ | guard)
        try:
            cluster.start_autoscaling_head(node, most, include_dashboard=False, **options)
            yield cluster
        finally:
            cluster.close()
        assert outside.read_text() == ""


def added_nodes(cluster):
    raylets = []
    for process in psutil.Process(cluster.nodes[0].pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.name() == "raylet" and process.ppid() != cluster.nodes[0].pid:
                raylets += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return raylets


@pytest.mark.parametrize("version", [2, 1])
def test_sweep_grows_from_no_node_to_two_and_back(version, tiny, tmp_path):
    (tmp_path / "s.yaml").write_text("base: [source-only, laptop]\nseeds: [0, 1, 2]")
    arguments = ["sweep", "s.yaml", *as_arguments(tiny | {"train.steps": 40}), "--out", "out"]
    arguments += ["sweep.concurrent=2"] if version == 1 else []
    with autoscaling({"CPU": 1}, 2, version=version) as cluster:
        assert added_nodes(cluster) == []
        spread = []

        def look(driver):
            spread.append([len(workers_below(node)) for node in added_nodes(cluster)])

        done = command(arguments, tmp_path, look, variables=cluster.variables)
        assert done.code == 0, done.stderr
        assert [1, 1] in spread and "Asking the autoscaler" in done.stderr
        runs = [RunDirectory(path) for path in (tmp_path / "out/trials").iterdir()]
        assert [run.result().steps for run in runs] == [40] * 3
        deadline = monotonic() + 120
        while added_nodes(cluster) and monotonic() < deadline:
            sleep(1)
        assert added_nodes(cluster) == []


def test_what_the_cluster_can_never_supply_is_refused(tiny, tmp_path):
    with autoscaling({"CPU": 1}, 2) as cluster:
        for setting, kind in [({"train.device": "gpu"}, "GPU"), ({"train.workers": 9}, "CPU")]:
            done = command(train_command(tiny | setting), tmp_path, variables=cluster.variables)
            assert (done.code, f"cannot supply a {kind}" in done.stderr) == (2, True), done.stderr
        assert added_nodes(cluster) == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU must be one in name only")
def test_head_with_cpus_asks_for_a_gpu_unless_told_not_to(tiny, tmp_path):
    with autoscaling({"CPU": 1, "GPU": 1}, 1, cpus=1) as cluster:
        arguments = train_command(tiny | {"train.device": "cpu"}, "cpu")
        assert command(arguments, tmp_path, variables=cluster.variables).code == 0
        assert added_nodes(cluster) == []
        too_many = train_command(tiny | {"train.workers": 2}, "two")
        done = command(too_many, tmp_path, variables=cluster.variables)
        assert (done.code, "cannot supply a GPU" in done.stderr) == (2, True), done.stderr
        done = command(train_command(tiny), tmp_path, variables=cluster.variables)
        assert (done.code, "cannot use its GPU" in done.stderr) == (1, True), done.stderr
