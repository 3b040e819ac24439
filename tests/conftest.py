import os
import signal

import faults
import huggingface_hub.constants
import pytest
import timm
import torch
from helpers import command, train_here
from safetensors.torch import save_file

from raysegda import api
from raysegda.data.scenes import CLASSES, write_scenes

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
huggingface_hub.constants.HF_HUB_OFFLINE = True
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
# A background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RAYSEGDA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Folders of generated scenes, and their shards under shards/."""
    root = tmp_path_factory.mktemp("scenes")
    (root / "classes.txt").write_text("\n".join(CLASSES))
    for name, count in {"day": 12, "night": 8, "val": 5}.items():
        write_scenes(root / name, count, night=name != "day", labelled=True)
        api.prepare("folder", root / name, root / "shards" / name, root / "classes.txt")
    api.prepare("folder", root / "night/images", root / "shards/unlabelled")
    return root


@pytest.fixture(scope="session")
def tiny(scenes):
    """Overrides that make any preset take a step in milliseconds."""
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), scenes / "encoder.safetensors")
    return {
        "data.source": str(scenes / "shards/day"),
        "data.target": str(scenes / "shards/unlabelled"),
        "data.val": str(scenes / "shards/val"),
        "data.crop": 64,
        "data.source_size": None,
        "data.target_size": None,
        "model.encoder": "test_resnet",
        "model.pretrained": str(scenes / "encoder.safetensors"),
        "model.width": 16,
        "train.steps": 4,
        "train.threads": 1,
        "train.precision": "fp32",
    }


@pytest.fixture(scope="session")
def frozen(tiny):
    """As `tiny`, with its encoder frozen under the detail head."""
    return tiny | {"model.tune": "none", "model.token_size": 16}


@pytest.fixture(scope="session")
def source_run(tiny, tmp_path_factory):
    """A model that has learned the day scenes."""
    settings = {"train.steps": 120, "optim.lr": 3e-3, "data.val": tiny["data.source"]}
    return train_here(tmp_path_factory.mktemp("source"), "source-only", tiny | settings)


@pytest.fixture(scope="session")
def from_source(tiny, source_run):
    return tiny | {"model.init": str(source_run.path), "data.val": None}


@pytest.fixture(scope="session")
def stateful(tiny):
    return tiny | faults.STATEFUL


@pytest.fixture(scope="session")
def whole_run(stateful, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("whole"), faults.PRESETS, stateful)


@pytest.fixture(scope="session")
def whole_sweep(stateful, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole_sweep")
    done = command(faults.sweep_command(folder, stateful), folder)
    assert done.code == 0, done.stderr
    outcome = faults.sweep_outcome(folder / "sweep")[0]
    assert {row["status"] for row in outcome["trials"]} == {"finished", "stopped"}
    return outcome


def pytest_collection_modifyitems(items):
    """Files with Ray take longest. Started first, they leave no worker idle at the end."""
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in with_ray)
