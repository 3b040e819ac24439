"""Real MLflow, on SQLite."""

import ast
import base64
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions
from io import BytesIO
from pathlib import Path

import cv2
import mlflow
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import claimed, experiment, train_here
from local import free_port
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from packaging.utils import canonicalize_name
from PIL import Image
from servers import Server, until_it_works

from raysegda import api
from raysegda.config.loading import load_config
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.runs.directory import Record, RunDirectory
from raysegda.runtime.experiments import experiment_for
from raysegda.storage.documents import data_uri
from raysegda.tracking.packaging import package
from raysegda.tracking.registry import register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("trained"), "source-only", tiny)


def registered(store, run, folder):
    copy = RunDirectory(shutil.copytree(run.path, folder))
    MirroredRun(store, copy, copy.experiment()).close()
    return register(store, copy, "m", "a test")


def test_command_that_never_began_can_be_corrected_in_place(tiny, tmp_path):
    store, run = Store(), RunDirectory(tmp_path)
    refused = MirroredRun(store, run, experiment("dacs", tiny | {"train.workers": 9}))
    refused.sync()
    config = load_config(["dacs", "laptop"], tiny)
    corrected = MirroredRun(store, run, experiment_for(config, run, run.path))
    assert (run.experiment().config.train.groups, corrected.id != refused.id) == (1, True)
    assert [r.info.run_id for r in store.client.search_runs([store.experiment_id])] == [
        corrected.id
    ]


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


def test_run_has_its_datasets_as_inputs(tiny, tmp_path):
    store, resolved = Store(), experiment("dacs", tiny | {"data.val": tiny["data.source"]})
    for _ in range(2):
        mirror = MirroredRun(store, RunDirectory(tmp_path / "run"), resolved)
    found = [
        (json.loads(one.dataset.source)["uri"], one.dataset.digest, one.tags[0].value)
        for one in store.client.get_run(mirror.id).inputs.dataset_inputs
    ]
    roles = {"data.source": "training", "data.target": "training", "data.val": "evaluation"}
    places = tiny | {"data.val": tiny["data.source"]}
    assert sorted(found) == sorted(
        (places[key], resolved.fingerprints[key][:32], role) for key, role in roles.items()
    )


def test_any_folder_name_holds_the_store_and_a_run(trained, tmp_path, monkeypatch):
    name = "my%20runs, what? a#b 100% 道路"
    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / name / "home"))
    registered(Store(), trained, tmp_path / name / "run")
    assert api.load_model("models:/m@champion").classes == trained.experiment().classes
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name / "home/mlflow.db").exists()
    assert list((tmp_path / name / "home/artifacts").rglob("model.safetensors"))


def test_registry_may_be_apart_from_the_runs(trained, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{tmp_path}/registry.db")
    registered(store := Store(), trained, tmp_path / "run")
    assert [m.name for m in MlflowClient(registry, registry).search_registered_models()] == ["m"]
    assert not MlflowClient(store.uri, store.uri).search_registered_models()
    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / "elsewhere"))
    assert api.load_model("models:/m@champion").classes == trained.experiment().classes

    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{tmp_path}/run/run.json/registry.db")
    with pytest.raises(InputError, match="MLFLOW_REGISTRY_URI"):
        api.train(["source-only", "laptop"], tiny, out=tmp_path / "never", register="m")
    assert not (tmp_path / "never").exists()


@pytest.mark.slow
def test_server_that_cannot_store_files_is_refused_before_training(
    tiny, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    port, database = free_port(), Store().uri
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1"]
    command += ["--port", str(port), "--backend-store-uri", database]
    command += ["--artifacts-destination", str(tmp_path / "file/artifacts")]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "0")
    server = Server(command, port, tmp_path / "server.log", cwd=tmp_path)
    try:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "through the server")
        store = until_it_works(Store)
        with pytest.raises(InputError, match=r"(?s)cannot store files.*500.*artifacts-destination"):
            api.train(["source-only", "laptop"], tiny, out=tmp_path / "run")
        run = RunDirectory(tmp_path / "run")
        assert not run.has_begun()
        assert "Waiting for" not in caplog.text
        assert store.client.get_run(run.mlflow_run_id()).info.status == "FAILED"
    finally:
        server.kill()


@pytest.fixture(scope="module")
def packaged(source_run, tmp_path_factory):
    classes = source_run.experiment().classes
    return package(source_run.model, classes, tmp_path_factory.mktemp("packaged"))


@pytest.fixture(scope="module")
def served(packaged):
    """What `mlflow models serve` runs, and the model in it."""
    path = sys.path.copy()
    model = mlflow.pyfunc.load_model(packaged)
    sys.path[:] = path  # MLflow puts the model's copy of raysegda first.
    return TestClient(scoring_server.init(model)), model


def test_served_model_takes_pixel_values_and_nothing_else(served, source_run, tiny):
    server, model = served
    images = np.stack([Dataset(tiny["data.source"]).image(0), np.zeros((96, 128, 3), np.uint8)])
    masks = [api.load_model(source_run.path).segment(image) for image in images]
    assert np.array_equal(model.predict(images), masks)
    for key, given in [("inputs", images), ("instances", images), ("inputs", images[:1] / 1)]:
        answer = server.post("/invocations", json={key: given.tolist()}).json()
        assert np.array_equal(answer["predictions"], masks[: len(given)])
    for message, wrong in {
        "floats from 0 to 1": images / 255,
        "other numbers, from -": (images / 255 - 0.45) / 0.22,
        "other numbers, from \\d": images.astype(int) * 16,
        r"shape \(3, 96, 128\)": images.transpose(0, 3, 1, 2),
        r"shape \(128, 3\)": images[0],
    }.items():
        with pytest.raises(MlflowException, match=message):
            model.predict(wrong)
        answer = server.post("/invocations", json={"inputs": wrong.tolist()})
        assert answer.status_code == 400
        assert re.search(message, answer.json()["message"])


def test_served_model_answers_files_with_files(served, source_run, tiny):
    server, model = served
    image, trained = Dataset(tiny["data.source"]).image(0), api.load_model(source_run.path)
    files = [
        cv2.imencode(kind, pixels)[1] for kind, pixels in [(".jpg", image), (".png", image[:50])]
    ]
    expected = [trained.segment_with_confidence(np.array(Image.open(BytesIO(f)))) for f in files]
    texts = [base64.encodebytes(files[0]).decode(), data_uri(files[1].tobytes())]

    def post(images, **params):
        return server.post("/invocations", json={"inputs": images, "params": params})

    def decoded(answers):
        return [[Image.open(BytesIO(base64.b64decode(v))) for v in a.values()] for a in answers]

    both, masks = (
        post(texts, confidence=True).json()["predictions"],
        post(texts).json()["predictions"],
    )
    assert [list(both[0]), list(masks[0])] == [["mask", "confidence"], ["mask"]]
    assert model.predict(np.array([file.tobytes() for file in files], object)) == masks
    for ours, (alone,), theirs in zip(decoded(both), decoded(masks), expected, strict=True):
        assert np.array_equal([alone, *ours], [theirs[0], *theirs])
    (arrays,) = post([image.tolist()], confidence=True).json()["predictions"]
    assert np.array_equal(list(arrays.values()), trained.segment_with_confidence(image))
    deep = cv2.imencode(".png", image.astype(np.uint16))[1]
    for message, wrong in {
        "Image 2 of the request is not base64": [texts[0], "photos/street.jpg"],
        "Image 1 of the request is damaged": [base64.b64encode(files[0][:700]).decode()],
        "Image 1 of the request is not a PNG": [base64.b64encode(b"only text").decode()],
        "has 3 bands of uint16": [base64.b64encode(deep).decode()],
        "all in base64": [texts[0], image.tolist()],
        "of one size": [image.tolist(), image[:50].tolist()],
    }.items():
        answer = post(wrong)
        assert (answer.status_code, message in answer.text) == (400, True), answer.text


def test_requests_at_once_get_their_own_masks(served, tiny):
    (server, model), data = served, Dataset(tiny["data.source"])
    files = [data_uri(cv2.imencode(".png", data.image(row))[1].tobytes()) for row in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda file: server.post("/invocations", json={"inputs": [file]}), files)
    masks = [answer.json()["predictions"][0] for answer in found]
    assert masks == model.predict(np.array(files, object))
    assert masks[0] != masks[1]


def test_served_model_requires_just_what_its_code_imports(packaged):
    script = """
import sys, mlflow, numpy
mlflow.pyfunc.load_model(sys.argv[1]).predict(numpy.zeros((1, 40, 40, 3), numpy.uint8))
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("raysegda")), sep="\\n")
"""
    output = subprocess.check_output([sys.executable, "-c", script, packaged], text=True)
    imported = {"mlflow"}
    for file in output.splitlines():
        for node in ast.parse(Path(file).read_text()).body:
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    needed = {
        name: {canonicalize_name(package) for package in providers[name]}
        for name in imported - sys.stdlib_module_names - {"raysegda"}
    }
    listed = {line.partition("==")[0] for line in (packaged / "requirements.txt").open()}
    assert [name for name, packages in needed.items() if not packages & listed] == []
    # Those two are imported only for a TIFF, or more than 8 bits.
    assert listed - set().union(*needed.values()) == {"rasterio", "tifffile"}


def test_local_models_are_used_without_importing_mlflow(trained, scenes, tmp_path):
    script = """
import sys
from raysegda import api
model, data, out = sys.argv[1:]
api.evaluate(model, data), api.predict(model, data, out)
print("mlflow" in sys.modules, "ray" in sys.modules)
"""
    command = [sys.executable, "-c", script, trained.path, scenes / "shards/val", tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["False", "False"]
