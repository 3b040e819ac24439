"""The alias `champion` moves only on a like-for-like comparison."""

import shutil
from itertools import count

import pytest
from helpers import experiment, train_here
from typer.testing import CliRunner

from raysegda import api
from raysegda.cli import app
from raysegda.cli.tracking import print_registration
from raysegda.data.scenes import CLASSES, write_scenes
from raysegda.errors import InputError
from raysegda.models.weights import weights_sha256
from raysegda.runs.directory import Record, RunDirectory
from raysegda.tracking.registry import register
from raysegda.tracking.runs import MirroredRun
from raysegda.tracking.store import Store


@pytest.fixture(scope="module")
def held_out(scenes, tmp_path_factory):
    """Day scenes that no model has seen: four, the first three, and those with other names."""
    root = tmp_path_factory.mktemp("held_out")
    (root / "other.txt").write_text("\n".join(name.upper() for name in CLASSES))
    for name, size, classes in [
        ("four", 4, scenes / "classes.txt"),
        ("three", 3, scenes / "classes.txt"),
        ("other", 3, root / "other.txt"),
    ]:
        write_scenes(root / name / "raw", size, night=False, labelled=True)
        api.prepare("folder", root / name / "raw", root / name / "shards", classes)
    return {name: str(root / name / "shards") for name in ("four", "three", "other")}


@pytest.fixture
def add(tiny, source_run, held_out, tmp_path):
    """Registers a model that has learned the day scenes, or one that has not."""
    store, numbers = Store(), count(1)

    def add(good, val="four", criterion="miou", **settings):
        start = {"model.init": str(source_run.path), "optim.lr": 1e-9} if good else {}
        settings = tiny | start | {"train.steps": 1, "data.val": held_out.get(val, val)} | settings
        run = train_here(tmp_path / str(next(numbers)), "source-only", settings)
        MirroredRun(store, run, run.experiment()).close()
        return register(store, run, "m", "a test", criterion)

    return add


def test_better_score_on_the_same_data_wins_once(add, tmp_path):
    assert [add(good).champion_version for good in (False, True, False, True)] == [1, 2, 2, 2]
    first = RunDirectory(tmp_path / "1")
    again = register(Store(), first, "m", "a test")
    assert (again.version, again.champion_version) == (1, 2)
    for uri in ("models:/m/1", f"runs:/{first.mlflow_run_id()}/model"):
        tensors = api.load_model(uri).network.state_dict()
        assert weights_sha256(tensors) == first.result().weights_sha256
    with pytest.raises(InputError, match="The registered models are: m"):
        api.load_model("models:/n@champion")


@pytest.mark.parametrize(("criterion", "field"), [("miou", "miou"), ("dice", "mdice")])
def test_champion_is_scored_again_on_other_data(criterion, field, add, held_out):
    add(False)
    assert add(True, "three", criterion).champion_version == 2
    entry = add(False, "four", criterion)
    own, theirs = (getattr(api.evaluate(f"models:/m/{n}", held_out["four"]), field) for n in (3, 2))
    assert entry.champion_version == 2
    assert f"{own:.2f}, against {theirs:.2f} for version 2" in entry.reason


def test_leaving_out_weak_classes_wins_nothing(add, held_out, tmp_path):
    add(True)
    first = RunDirectory(tmp_path / "1").result()
    weakest = sorted(first.iou, key=first.iou.get)[:3]
    entry = add(True, **{"data.unscored": weakest})
    assert RunDirectory(tmp_path / "2").result().miou > first.miou
    assert entry.champion_version == 1
    assert f"{first.miou:.2f}, against {first.miou:.2f}" in entry.reason


def test_champion_stays_where_no_fair_comparison_exists(add, tiny, held_out, capsys):
    add(False)
    other_classes = add(False, None, **{"data.source": held_out["other"]})
    for entry, reason in [
        (other_classes, "classes"),
        (add(True, None), "no data.val"),
        (add(True, tiny["data.source"]), "not held out"),
    ]:
        assert entry.champion_version == 1
        assert reason in entry.reason
    tags = Store().client.get_model_version("m", "4").tags
    assert (tags["held_out"], "not held out" in tags["caveats"]) == ("false", True)

    print_registration(entry)
    advice = capsys.readouterr().out.splitlines()[-1].partition(": raysegda ")[2]
    assert CliRunner().invoke(app, advice.split()).exit_code == 0
    assert int(Store().client.get_model_version_by_alias("m", "champion").version) == 4
    with pytest.raises(InputError, match="version 9 of m"):
        api.tracking.promote("m", 9)


def test_champion_that_cannot_be_fetched_stays(add, tmp_path):
    add(False)
    next((tmp_path / "home").rglob("model.safetensors")).unlink()
    entry = add(True)
    assert (entry.champion_version, "could not be compared" in entry.reason) == (1, True)


def test_registry_names_the_classes_that_a_model_misses(add, tmp_path):
    add(False)
    iou = RunDirectory(tmp_path / "1").result().iou
    version = Store().client.get_model_version("m", "1")
    run = Store().client.get_run(version.run_id)
    assert version.description == version.tags["caveats"] == run.data.tags["caveats"]
    assert iou["person"] < 1
    assert "person" in version.description


def test_without_labels_only_a_better_score_on_the_same_data_wins(source_run, tiny, tmp_path):
    store, champions, same = Store(), [], tiny["data.target"]
    scores = [(30.0, same), (20.0, same), (0.0, same), (31.0, same), (90.0, tiny["data.val"])]
    for number, (score, target) in enumerate(scores):
        run = RunDirectory(tmp_path / str(number))
        settings = tiny | {"data.val": None, "data.target": target}
        MirroredRun(store, run, experiment("dacs", settings))
        shutil.copy(source_run.model, run.model)
        run.append(Record(4, 0, {"label_free/combined": score}))
        run.finish(4, None, None, "sha")
        champions.append(register(store, run, "m", "a test").champion_version)
    assert champions == [1, 1, 1, 4, 4]
