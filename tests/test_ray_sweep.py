"""One real sweep through the CLI, and everything that it must leave behind."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
from helpers import as_arguments, command, train_here
from mlflow import MlflowClient
from PIL import Image
from sklearn.metrics import jaccard_score

from raysegda import api
from raysegda.errors import InputError

pytestmark = pytest.mark.ray

# In order: a good rate, one too low to learn, one that blows up, and all but the first again.
# How two different good rates rank after 30 steps depends on the processor's rounding.
SWEEP = """
base: [prn, laptop]
space:
  optim.lr: [3e-3, 1e-9, 1e30, 3.000000000001e-3]
asha: {reduction: 2, rungs: 1}
search_seed: 5  # leaves them in this order
concurrent: 1
"""


@pytest.fixture(scope="module")
def swept(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep.yaml").write_text(SWEEP)
    settings = tiny | {"train.steps": 60, "train.log_every": 10}
    arguments = ["sweep", "sweep.yaml", *as_arguments(settings), "--out", "out", "--register", "m"]
    done = command(arguments, folder)
    assert (folder / "out/trials.csv").exists(), done.stderr
    rows = list(csv.DictReader((folder / "out/trials.csv").read_text().splitlines()))
    uri = f"sqlite:///{folder}/home/mlflow.db"
    best = max((r for r in rows if r["status"] == "finished"), key=lambda r: float(r["miou"]))
    return SimpleNamespace(
        folder=folder, settings=settings, done=done, rows=rows, uri=uri, best=best
    )


@pytest.fixture
def at_home(swept, monkeypatch):
    monkeypatch.setenv("RAYSEGDA_HOME", str(swept.folder / "home"))


def test_asha_stops_a_trial_and_later_ones_still_run(swept):
    good, slow, broken, last = swept.rows
    assert (good["status"], good["steps"]) == ("finished", "60")
    assert (slow["status"], slow["steps"]) == ("stopped", "30")
    assert broken["status"] == "failed"
    assert (last["status"], last["steps"]) == ("finished", "60")
    assert swept.done.code == 1
    assert "Trial 002-seed0 failed: loss/" in swept.done.stdout


def test_trial_on_ray_equals_the_same_run_in_one_process(swept, tmp_path):
    here = train_here(tmp_path, "prn", swept.settings | {"optim.lr": 3e-3}).result()
    there = json.loads((swept.folder / "out/trials/000-seed0/result.json").read_text())
    assert (there["weights_sha256"], there["miou"]) == (here.weights_sha256, here.miou)


def test_it_is_private_quiet_and_leaves_no_process(swept):
    assert swept.done.listening
    assert swept.done.listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert swept.done.outside == ""
    assert swept.done.survivors == []
    progress = swept.done.stderr.split("Starting 1 CPU worker.\n")[1]
    assert all("-seed0" in line for line in progress.splitlines()), swept.done.stderr
    assert "Started a local Ray instance" in (swept.folder / "out/ray.log").read_text()


def test_mlflow_has_a_parent_and_children_in_their_true_states(swept):
    client = MlflowClient(swept.uri)
    children = [client.get_run(row["mlflow_run_id"]) for row in swept.rows]
    assert [c.info.status for c in children] == ["FINISHED", "KILLED", "FAILED", "FINISHED"]
    (parent,) = {child.data.tags["mlflow.parentRunId"] for child in children}
    assert client.get_run(parent).info.status == "FAILED"
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(parent)]
    data = children[0].data
    assert (data.params["optim.lr"], data.params["train.groups"]) == ("0.003", "1")
    assert {"code_version", "fingerprint.data.source", "fingerprint.data.target"} <= set(data.tags)
    assert data.metrics["val/miou"] == float(swept.rows[0]["miou"])
    assert {"val/iou/road", "loss/prn_target_bce", "prn/noisy_share"} <= set(data.metrics)
    history = client.get_metric_history(children[0].info.run_id, "loss/source")
    assert [point.step for point in history] == [10, 20, 30, 40, 50, 60]
    assert len(client.list_artifacts(children[0].info.run_id, "panels")) == 4  # 20, 30, 40, 60
    champion = client.get_model_version_by_alias("m", "champion")
    assert champion.run_id == swept.best["mlflow_run_id"]
    assert "labels of data.val" in champion.tags["chosen_by"]


def test_miou_of_predicted_files_is_the_reported_one(swept, scenes):
    predicted = command(
        ["predict", "models:/m@champion", scenes / "val/images", "--out", "masks"], swept.folder
    )
    assert (predicted.code, predicted.stderr, predicted.outside) == (0, "", "")
    truth, masks = (
        np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))]).ravel()
        for folder in (scenes / "val/labels", swept.folder / "masks")
    )
    miou = 100 * jaccard_score(truth, masks, average="macro")
    assert miou == pytest.approx(float(swept.best["miou"]), abs=1e-9)
    scored = command(["evaluate", "out", scenes / "shards/val", "--json"], swept.folder)
    assert json.loads(scored.stdout)["miou"] == float(swept.best["miou"])


def test_registered_model_answers_under_mlflow_models_serve(swept, at_home, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    server = psutil.Popen(
        f"mlflow models serve -m models:/m@champion --env-manager local --port {port}".split(),
        cwd=tmp_path,
        env=os.environ | {"MLFLOW_TRACKING_URI": swept.uri, "PATH": programs},
    )
    images = np.random.default_rng(0).integers(256, size=(2, 37, 53, 3), dtype=np.uint8)
    try:
        for _ in range(240):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                    break
            time.sleep(0.5)
        url = f"http://127.0.0.1:{port}/invocations"
        answer = requests.post(url, json={"inputs": images.tolist()}, timeout=120).json()
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
    model = api.load_model("models:/m@champion")
    assert np.array_equal(answer["predictions"], [model.segment(image) for image in images])


def test_registered_model_carries_its_classes_and_its_code(swept, tmp_path):
    script = """
import sys, mlflow, numpy
model = mlflow.pyfunc.load_model("models:/m@champion")
masks = model.predict(numpy.zeros((1, 45, 70, 3), numpy.uint8))
bundled = "/code/raysegda/" in sys.modules["raysegda"].__file__
classes = model.metadata.metadata["classes"]
print(classes[0], masks.shape, masks.dtype, bundled, "ray" in sys.modules)
"""
    environment = os.environ | {"MLFLOW_TRACKING_URI": swept.uri}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output.decode().strip() == "sky (1, 45, 70) uint8 True False"


def test_another_sweep_in_the_directory_is_refused_by_key(swept, at_home):
    file, out = swept.folder / "sweep.yaml", swept.folder / "out"
    with pytest.raises(InputError, match=r"train\.steps was 60, and is now 80"):
        api.sweep(file, swept.settings | {"train.steps": 80}, out=out)
    with pytest.raises(InputError, match=r"asha\.reduction was 2"):
        api.sweep(file, swept.settings | {"sweep.asha.reduction": 3}, out=out)
    with pytest.raises(InputError, match=r"already holds .*sweep\.json"):
        api.train("prn", swept.settings, out=out)


STAGED = """
base: [dtst, laptop]
settings: {model.init: 'source:plain', train.steps: 12}
sources:
  plain: {base: [source-only, laptop], settings: {optim.lr: 3e-3}}
space:
  tcr.interval: {low: 4, high: 11}
samples: 7
search: optuna
keep_models: 2
"""


@pytest.mark.slow
def test_staged_search_without_labels_survives_sigterm_and_pays_once(tiny, tmp_path, monkeypatch):
    (tmp_path / "sweep.yaml").write_text(STAGED)
    settings = tiny | {"data.val": None, "train.steps": 12, "sources.train.steps": 120}
    settings |= {"data.target": tiny["data.source"]}
    arguments = ["sweep", "sweep.yaml", *as_arguments(settings), "--out", "out", "--register", "m"]

    def terminate(process):
        if (tmp_path / "out/trials/001-seed0/result.json").exists():
            os.killpg(process.pid, signal.SIGTERM)
            return True
        return False

    broken = command(arguments, tmp_path, terminate)
    assert (broken.code, broken.survivors) == (130, []), broken.stderr
    client = MlflowClient(f"sqlite:///{tmp_path}/home/mlflow.db")
    assert {run.info.status for run in client.search_runs(["1"])} == {"FINISHED", "KILLED"}

    done = command(arguments, tmp_path)
    assert done.code == 0, done.stderr
    state = api.report(tmp_path / "out").state
    assert [trial.progress.status for trial in state.trials] == ["finished"] * 8
    assert [run.info.status for run in client.search_runs(["1"])] == ["FINISHED"] * 9
    assert state.steps_taken < 120 + 7 * 12
    kept = {trial.name for trial in state.trials if trial.run.model.exists()}
    adapted = [trial for trial in state.ranked if trial.name != "source-plain-seed0"]
    assert kept == {"source-plain-seed0", *(trial.name for trial in adapted[:2])}
    assert not list(tmp_path.glob("out/**/step-*.safetensors"))
    assert (
        "without target labels"
        in client.get_model_version_by_alias("m", "champion").tags["chosen_by"]
    )

    # As if the driver had been killed just as each trial ended. The next command tidies up.
    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / "home"))
    shutil.rmtree(tmp_path / "home/finished")
    state.best.run.checkpoint_at(12).touch()
    api.sweep(tmp_path / "sweep.yaml", settings, out=tmp_path / "out")
    assert state.best.run.saved_steps() == []

    # Another sweep with the same source model and the best cell computes nothing.
    cell = state.cell_of(adapted[0]).values
    other = api.sweep(tmp_path / "sweep.yaml", settings | cell, out=tmp_path / "other").state
    assert (other.steps_taken, other.trials[-1].final) == (0, adapted[0].final)
    assert not (tmp_path / "other/ray.log").exists()
