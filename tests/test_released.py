"""What release 0.1.0 stored still opens, resumes and scores the same. See released/README.md."""

import csv
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import numpy as np
import pytest
from helpers import REPOSITORY, command, train_here
from mlflow import MlflowClient
from PIL import Image

from raysegda import api
from raysegda.data.dataset import Dataset
from raysegda.data.scenes import write_scenes
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.tracking.registry import register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store

FIXTURES = REPOSITORY / "tests/released"
MADE_IN = "/tmp/example"
# In points of mIoU. Processors round differently, and further steps of training amplify that.
SCORED, TRAINED = 0.05, 2.0


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The release's results. Its files are in the working directory."""
    with tarfile.open(FIXTURES / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    dump = (tmp_path / "runs/mlflow.sql").read_text().replace(MADE_IN, str(tmp_path))
    with closing(sqlite3.connect(tmp_path / "runs/mlflow.db")) as database:
        database.executescript(dump)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / "runs"))
    monkeypatch.syspath_prepend(FIXTURES)
    return json.loads((tmp_path / "expected.json").read_text())


def repeat(line, folder):
    path = os.pathsep.join([str(REPOSITORY / "tests/guard"), str(FIXTURES)])
    variables = {"RAYSEGDA_HOME": str(folder / "runs"), "PYTHONPATH": path}
    done = command(line.split(), folder, variables=variables)
    assert done.code == 0, done.stderr
    return MlflowClient(f"sqlite:///{folder}/runs/mlflow.db")


def pictures(folder):
    return np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))])


def test_shards_hold_the_scenes(expected, tmp_path):
    for name in ("day", "night", "val"):
        dataset = Dataset(f"shards/{name}")
        dataset.verify()
        readers = {"images": dataset.image} | ({} if name == "night" else {"labels": dataset.label})
        for kind, read in readers.items():
            stored = [read(row) for row in range(len(dataset))]
            assert np.array_equal(stored, pictures(tmp_path / name / kind))


@pytest.mark.parametrize("model", ["finished", "models:/m@champion"])
def test_model_scores_the_same(expected, model):
    scores = api.evaluate(model, "shards/day")
    assert scores.miou == pytest.approx(expected["scores"]["miou"], abs=SCORED)
    assert scores.iou == pytest.approx(expected["scores"]["iou"], abs=5 * SCORED)


def test_predict_can_be_repeated_over_the_masks_of_the_release(expected, tmp_path):
    before = pictures(tmp_path / "masks")
    api.predict("finished", "day/images", "masks", overlays=True)
    assert (pictures(tmp_path / "masks") != before).mean() < SCORED / 100


def test_mask_of_the_release_that_was_corrected_by_hand_is_kept(expected, tmp_path):
    mask = Image.open(tmp_path / "masks/0002.png")
    mask.putpixel((0, 0), 3)
    mask.save(tmp_path / "masks/0002.png")
    with pytest.raises(InputError, match=r"away:\s+masks/0002\.png is not one of raysegda's$"):
        api.predict("finished", "day/images", "masks")


def test_champion_of_the_release_is_scored_again_for_a_challenger(expected, tiny, tmp_path):
    write_scenes(tmp_path / "unseen", 2, night=False, labelled=True)
    api.prepare("folder", "unseen", "shards/unseen", "classes.txt")
    run = train_here(tmp_path / "new", "source-only", tiny | {"data.val": "shards/unseen"})
    MirroredRun(store := Store(), run, run.experiment())
    entry = register(store, run, "m", "a test")
    assert (entry.version, entry.champion_version) == (2, 1)
    assert f"against {api.evaluate('finished', 'shards/unseen').miou:.2f} for" in entry.reason


def test_registered_model_is_served_by_the_code_that_it_carries(expected, tmp_path):
    script = """
import glob, mlflow, numpy, PIL.Image
images = numpy.stack([PIL.Image.open(path) for path in sorted(glob.glob("day/images/*"))])
numpy.save("served", mlflow.pyfunc.load_model("models:/m@champion").predict(images))
"""
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/runs/mlflow.db"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert (np.load("served.npy") != pictures(tmp_path / "masks")).mean() < SCORED / 100


def test_finished_run_is_not_trained_or_registered_again(expected, tmp_path):
    run = RunDirectory(tmp_path / "finished")
    result, model = run.result(), run.model.read_bytes()
    client = repeat(expected["commands"]["finished"], tmp_path)
    assert (run.result(), run.model.read_bytes()) == (result, model)
    assert [version.run_id for version in client.search_model_versions()] == [result.mlflow_run_id]


@pytest.mark.ray
def test_run_goes_on_from_its_checkpoint(expected, tmp_path):
    run = RunDirectory(tmp_path / "halfway")
    saved, tracked = run.saved_step(), run.mlflow_run_id()
    before = [record for record in run.records() if record.step <= saved]
    assert 0 < saved < 60
    client = repeat(expected["commands"]["halfway"], tmp_path)
    records = run.records()
    assert records[: len(before)] == before  # With their times, so they were not taken again.
    assert [record.step for record in records] == [r["step"] for r in expected["halfway"]]
    # Any state that was lost would show in the very next losses.
    following = expected["halfway"][len(before)]["metrics"]
    losses = {key: value for key, value in following.items() if key.startswith("loss/")}
    assert {key: records[len(before)].metrics[key] for key in losses} == pytest.approx(losses, 0.01)
    final = expected["halfway"][-1]["metrics"]["val/miou"]
    assert run.result().miou == pytest.approx(final, abs=TRAINED)
    assert client.get_run(tracked).info.status == "FINISHED"
    points = client.get_metric_history(tracked, "loss/source")
    assert sorted((p.step, p.value) for p in points) == list(run.curve("loss/source").items())


@pytest.mark.ray
def test_sweep_goes_on_with_the_same_decisions(expected, tmp_path):
    def kept(name):
        run = RunDirectory(tmp_path / "sweep/trials" / name)
        return run.mlflow_run_id(), [record for record in run.records() if record.step <= 30]

    statuses = [trial.progress.status for trial in api.report("sweep").state.trials]
    assert set(statuses) == {"finished", "stopped", "unfinished", "pending"}
    begun = [row["trial"] for row in expected["trials"][:6]]
    before = list(map(kept, begun))
    client = repeat(expected["commands"]["sweep"], tmp_path)
    assert list(map(kept, begun)) == before
    rows = csv.DictReader((tmp_path / "sweep/trials.csv").read_text().splitlines())
    for row, wanted in zip(rows, expected["trials"], strict=True):
        for key in ("trial", "optim.lr", "seed", "status", "steps"):
            assert row[key] == wanted[key]
        assert float(row["miou"]) == pytest.approx(float(wanted["miou"]), abs=TRAINED)
    children = [run for run in client.search_runs(["1"]) if "mlflow.parentRunId" in run.data.tags]
    assert sorted(run.info.status for run in children) == ["FINISHED"] * 4 + ["KILLED"] * 4
