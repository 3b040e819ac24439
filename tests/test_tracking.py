"""Real MLflow, on SQLite."""

import shutil

import numpy as np
import pytest
from helpers import claimed, experiment, train_here
from PIL import Image

from raysegda import api
from raysegda.config.loading import load_config
from raysegda.errors import InputError
from raysegda.models.weights import weights_sha256
from raysegda.runs.directory import Record, RunDirectory
from raysegda.runtime.launch import experiment_for
from raysegda.tracking.registry import register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("trained"), "source-only", tiny)


def test_champion_moves_only_to_a_model_that_is_not_worse(trained, tiny, tmp_path):
    store, runs = Store(), []

    def add(miou, val="data.val"):
        run = RunDirectory(tmp_path / str(len(runs)))
        MirroredRun(store, run, experiment("source-only", tiny | {"data.val": tiny.get(val)}))
        shutil.copy(trained.model, run.model)
        run.finish(4, miou, None, "sha")
        runs.append(run)
        entry = register(store, run, "model", "a test")
        return entry.version, entry.champion_version

    assert add(40.0) == (1, 1)
    assert add(39.0) == (2, 1)
    assert add(41.0) == (3, 3)
    assert add(None, val=None) == (4, 3)
    assert add(10.0, val="data.source") == (5, 5)
    assert add(40.5) == (6, 5)
    again = register(store, runs[2], "model", "a test")
    assert (again.version, again.champion_version) == (3, 5)
    assert int(store.client.get_model_version_by_alias("model", "champion").version) == 5
    for uri in (
        "models:/model@champion",
        "models:/model/2",
        f"runs:/{runs[0].mlflow_run_id()}/model",
    ):
        assert (
            weights_sha256(api.load_model(uri).network.state_dict())
            == trained.result().weights_sha256
        )
    with pytest.raises(InputError, match="The registered models are: model"):
        api.load_model("models:/modle@champion")


def test_without_labels_the_champion_moves_only_to_a_better_label_free_score(
    trained, tiny, tmp_path
):
    store, champions = Store(), []
    for number, score in enumerate([30.0, 20.0, 0.0, 31.0]):
        run = RunDirectory(tmp_path / str(number))
        MirroredRun(store, run, experiment("dacs", tiny | {"data.val": None}))
        shutil.copy(trained.model, run.model)
        run.append(Record(4, 0, {"label_free/combined": score}))
        run.finish(4, None, None, "sha")
        champions.append(register(store, run, "model", "a test").champion_version)
    assert champions == [1, 1, 1, 4]


def test_command_that_never_began_can_be_corrected_in_place(tiny, tmp_path):
    store, run = Store(), RunDirectory(tmp_path)
    refused = MirroredRun(store, run, experiment("dacs", tiny | {"train.workers": 9}))
    config = load_config(["dacs", "laptop"], tiny)
    corrected = MirroredRun(store, run, experiment_for(config, run, run.path))
    assert (run.experiment().config.train.groups, corrected.id != refused.id) == (1, True)


def test_metrics_arrive_once_whatever_the_class_names_and_restarts(tiny, tmp_path):
    store, run = Store(), claimed(tmp_path / "run", "prn", tiny)
    names = ["loss/source", "val/iou/../a%b", "val/iou/../a&b", "val/iou/traffic light"]
    for step in (1, 2):
        mirror = MirroredRun(store, run, run.experiment())
        run.note_progress(step, None)
        run.append(Record(step, 1000.0 + step, dict.fromkeys(names, step / 2)))
        mirror.sync()
        assert store.client.get_run(mirror.id).info.status == "RUNNING"
        mirror.close()
        assert store.client.get_run(mirror.id).info.status == "KILLED"
    logged = store.client.get_run(mirror.id).data.metrics
    assert len(logged) == 4
    assert "val/iou/traffic light" in logged
    history = store.client.get_metric_history(mirror.id, "loss/source")
    assert [(point.step, point.value) for point in history] == [(1, 0.5), (2, 1.0)]


def test_predict_does_the_good_images_and_lists_the_bad(trained, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    Image.new("L", (50, 40)).save(tmp_path / "in/deep/grey.v1.jpg")
    (tmp_path / "in/bad.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"(?s)Wrote 1 masks.*bad\.png"):
        api.predict(trained.path, tmp_path / "in", tmp_path / "out")
    assert np.asarray(Image.open(tmp_path / "out/grey.v1.png")).shape == (40, 50)


def test_predict_overwrites_no_image_label_or_other_mask(trained, scenes, tmp_path):
    with pytest.raises(InputError, match="holds some of the images"):
        api.predict(trained.path, scenes / "val/images", scenes / "val/images")
    with pytest.raises(InputError, match="true labels"):
        api.predict(trained.path, scenes / "val", scenes / "val/labels")
    with pytest.raises(InputError, match="share the name 0000"):
        api.predict(trained.path, scenes, tmp_path)
