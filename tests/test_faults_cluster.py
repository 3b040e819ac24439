"""Faults on a cluster of three nodes that share only an object store and an MLflow server."""

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import requests
import servers
from faults import (
    assert_same_run,
    assert_same_sweep,
    kill_all,
    once,
    sweep_command,
    train_command,
    workers_below,
)
from helpers import REPOSITORY, command
from local import LocalCluster
from mlflow import MlflowClient

from raysegda import api
from raysegda.runs.directory import RunDirectory
from raysegda.storage.files import copy_file
from raysegda.storage.paths import locate

pytestmark = pytest.mark.slow
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.fixture(scope="module")
def lab(stateful, scenes, whole_sweep):
    """`whole_sweep` comes first, so that it runs without these servers."""
    with ExitStack() as stack:
        # Short, because Ray's sockets are in it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rsd-")))
        store, keys = servers.object_store(folder)
        stack.callback(store.kill)
        database, logins = servers.database(folder)
        stack.callback(database.process.terminate)
        tracking, login = servers.tracking_server(folder, keys | logins)
        stack.callback(tracking.kill)
        stack.enter_context(patch.dict(os.environ, keys | login))

        (folder / "outside.log").touch()
        guard = {
            "PYTHONPATH": str(REPOSITORY / "tests/guard"),
            "OUTSIDE_LOG": str(folder / "outside.log"),
        }
        cluster = LocalCluster(folder, os.environ | guard)
        stack.callback(cluster.close)
        cluster.start_head()
        cluster.add_node(), cluster.add_node()

        settings = dict(stateful)
        for role, name in {"source": "day", "target": "night/images", "val": "val"}.items():
            settings[f"data.{role}"] = f"s3://lab/shards/{role}"
            classes = None if role == "target" else scenes / "classes.txt"
            api.prepare("folder", scenes / name, settings[f"data.{role}"], classes)
        settings["model.pretrained"] = "s3://lab/encoder.safetensors"
        copy_file(Path(stateful["model.pretrained"]), locate(settings["model.pretrained"]))
        client = MlflowClient(login["MLFLOW_TRACKING_URI"])
        servers.until_it_works(client.search_experiments)
        secrets = [
            keys["AWS_SECRET_ACCESS_KEY"],
            login["MLFLOW_TRACKING_PASSWORD"],
            cluster.variables["RAY_AUTH_TOKEN"],
        ]
        yield SimpleNamespace(
            folder=folder, store=store, tracking=tracking, cluster=cluster, settings=settings,
            client=client, secrets=secrets,
        )  # fmt: skip


def on_cluster(lab, arguments, folder, during=None, **variables):
    return command(arguments, folder, during, variables=lab.cluster.variables | variables)


def test_node_killed_with_one_to_spare(lab, whole_run, tmp_path):
    run = RunDirectory(locate("s3://lab/runs/node"))

    def kill_its_node(driver):
        nodes = [psutil.Process(node.pid) for node in lab.cluster.nodes[1:]]
        (busy,) = filter(workers_below, nodes)
        kill_all(busy)
        (other := tmp_path / "other").mkdir()
        second = on_cluster(lab, train_command(lab.settings, run.path), other)
        assert (second.code, "in use by another" in second.stderr) == (2, True)

    during = once(lambda: run.saved_step() >= 20, kill_its_node)
    done = on_cluster(lab, train_command(lab.settings, run.path), tmp_path, during)
    lab.cluster.add_node()
    assert done.code == 0, done.stderr
    assert "node lost its workers" in done.stderr
    assert_same_run(run.path, whole_run, lab.client)


@pytest.mark.parametrize(("name", "seconds"), [("tracking", 60), ("store", 10)])
def test_server_away(name, seconds, lab, whole_run, tmp_path):
    run, server = RunDirectory(locate(f"s3://lab/runs/{name}")), getattr(lab, name)

    def outage(driver):
        server.kill()
        time.sleep(seconds)
        if name == "tracking":
            assert run.result() and driver.poll() is None, (
                "Training goes on, and the command waits."
            )
        server.start()

    during = once(run.saved_step, outage)
    done = on_cluster(lab, train_command(lab.settings, run.path), tmp_path, during)
    assert done.code == 0, done.stderr
    assert_same_run(run.path, whole_run, lab.client)


def test_detached_sweep_is_stopped_continued_and_registered(
    lab, whole_sweep, tmp_path, monkeypatch
):
    dashboard = f"http://127.0.0.1:{lab.cluster.dashboard_port}"
    arguments = [
        *sweep_command(tmp_path, lab.settings, "s3://lab/sweep"),
        "--register",
        "m",
        "--detach",
    ]

    def ask(*words):
        done = on_cluster(lab, words, tmp_path, RAY_ADDRESS=dashboard)
        assert done.code == 0, done.stderr
        return done.stdout.strip()

    def ended(job):
        while (status := ask("job", "status", job)) in ("PENDING", "RUNNING"):
            time.sleep(8)
        return status

    first, run = ask(*arguments), RunDirectory(locate("s3://lab/sweep/trials/000-seed1"))
    servers.until_it_works(lambda: run.saved_steps()[0], 240)
    ask("job", "stop", first)
    assert ended(first) == "STOPPED"
    assert lab.client.get_run(run.mlflow_run_id()).info.status == "KILLED"
    second = ask(*arguments)
    status, log = ended(second), ask("job", "logs", second)
    assert (status, "models:/m@champion" in log) == ("SUCCEEDED", True), log
    assert_same_sweep("s3://lab/sweep", whole_sweep, lab.client)
    best = api.report("s3://lab/sweep").state.best
    assert api.evaluate("models:/m@champion", lab.settings["data.val"]).miou == best.progress.miou

    written = [log, str(lab.client.get_run(run.mlflow_run_id()).data)]
    written += [
        (locate("s3://lab/sweep") / name).read_bytes().decode()
        for name in ("ray.log", "report.html")
    ]
    assert not [secret for secret in lab.secrets for text in written if secret in text]
    caches = [list(node.glob("cache/*/files/*.parquet")) for node in lab.folder.glob("node*")]
    assert 0 < max(map(len, caches)) <= 3, "A node fetches each of the three shards once."


def test_what_cannot_work_is_refused_before_compute(lab, stateful, tmp_path):
    def refused(settings, **variables):
        done = on_cluster(
            lab, train_command(settings, "s3://lab/runs/refused"), tmp_path, **variables
        )
        assert done.code == 2, done.stderr
        assert not any(secret in done.stderr for secret in lab.secrets)
        return done.stderr

    settings = lab.settings | {"train.groups": 9}
    assert "can supply only 4" in refused(settings | {"train.workers": 9})
    closed = f"127.0.0.1:{servers.free_port()}"
    assert "Cannot join Ray" in refused(settings, RAY_ADDRESS=closed)
    assert "Cannot use the MLflow store" in refused(
        settings, MLFLOW_TRACKING_URI=f"http://{closed}"
    )
    assert "Cannot use the MLflow store" in refused(settings, MLFLOW_TRACKING_PASSWORD="wrong")
    assert "Cannot read s3://lab" in refused(settings, AWS_ENDPOINT_URL=f"http://{closed}")
    lab.cluster.add_node(AWS_SECRET_ACCESS_KEY="wrong")
    assert "cannot reach the storage" in refused(settings)


def test_servers_want_a_login_and_stay_on_loopback(lab):
    dashboard = f"http://127.0.0.1:{lab.cluster.dashboard_port}/api/jobs/"
    experiments = (
        f"{os.environ['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/experiments/get?experiment_id=0"
    )
    assert [requests.get(url, timeout=30).status_code for url in (dashboard, experiments)] == [
        401,
        401,
    ]
    pids = {process.pid for process in psutil.Process().children(recursive=True)}
    listening = [s for s in psutil.net_connections() if s.pid in pids and s.status == "LISTEN"]
    assert not [
        (s.laddr, psutil.Process(s.pid).cmdline()[:3])
        for s in listening
        if s.laddr.ip not in LOOPBACK
    ]
    assert (lab.folder / "outside.log").read_text() == ""
