"""`adapt`: its plan, its verdict, and the whole command on real Ray."""

import json
import shutil

import numpy as np
import pytest
from helpers import as_arguments, command, train_here
from sklearn.metrics import jaccard_score

from raysegda import api
from raysegda.adapt.comparison import compare
from raysegda.data.metrics import confusion_matrix
from raysegda.data.tallies import gain_interval, pooled_iou, tally
from raysegda.errors import InputError
from raysegda.runs.directory import Record, RunDirectory
from raysegda.sweep.state import TrialState


@pytest.fixture(scope="module")
def small(frozen):
    """No download, and nothing that names a dataset."""
    kept = ("model.encoder", "model.pretrained", "model.tune", "model.width", "train.precision")
    return {key: frozen[key] for key in kept}


def test_baseline_has_the_same_plan_and_dry_run_writes_nothing(scenes, small, tmp_path):
    plans = [
        api.plan_adapt(scenes / "day", scenes / "night", small, out=tmp_path / "out", minutes=m)
        for m in (2, 4)
    ]
    assert not (tmp_path / "out").exists()
    assert plans[0].settings["train.steps"] < plans[1].settings["train.steps"]
    assert "test_resnet, frozen" in plans[0].lines[0]
    baseline, adapted = (trial.config.model_dump() for trial in plans[0].sweep.trials)
    assert (baseline.pop("teacher")["enabled"], adapted.pop("teacher")["enabled"]) == (False, True)
    assert baseline == adapted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overrides": {"train.stepz": 5}}, "Did you mean train.steps"),
        ({"overrides": {"data.val": "x"}}, "takes data.val as --val"),
        ({"minutes": -1}, "plan.minutes"),
        ({"register": "a b"}, "--register"),
        ({"target": "nowhere"}, "nowhere"),
    ],
)
def test_bad_arguments_are_refused_before_training(scenes, tmp_path, change, message):
    arguments = {"source": scenes / "day", "target": scenes / "night", "out": tmp_path} | change
    with pytest.raises(InputError, match=message):
        api.adapt(**arguments)
    assert not (tmp_path / "trials").exists()


def test_dropping_a_class_is_no_gain():
    before, after = np.array([[[99, 4], [100, 10]]] * 3), np.array([[[100, 0], [100, 0]]] * 3)
    assert gain_interval(before, after) == pytest.approx((-19.5, -19.5))


def test_overrides_of_the_source_side_reach_the_baseline_too(scenes, small, tmp_path):
    overrides = small | {"rare_class.enabled": True, "mic.weight": 1, "sweep.seeds": [3, 4]}
    plan = api.plan_adapt(scenes / "day", scenes / "night", overrides, out=tmp_path)
    found = [
        (t.config.seed, t.config.rare_class.enabled, t.config.mic.weight) for t in plan.sweep.trials
    ]
    assert found == [(3, True, 0), (4, True, 0), (3, True, 1), (4, True, 1)]


def test_a_given_model_keeps_its_frames_and_an_overrun_is_announced(scenes, source_run, tmp_path):
    plan = api.plan_adapt(source_run.path, scenes / "night", {"train.steps": 10**5}, out=tmp_path)
    assert {trial.config.data.target_size for trial in plan.sweep.trials} == {None}
    assert "over the budget" in plan.warnings[0]


def test_pooled_iou_is_scikit_learns_and_the_interval_tells_a_gain_from_noise():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=(20, 400)).astype(np.uint8)

    def tallies(wrong):
        masks = np.where(rng.random(truth.shape) < wrong, (truth + 1) % 3, truth)
        return masks, np.array(
            [tally(confusion_matrix(*pair, 3)) for pair in zip(truth, masks, strict=True)]
        )

    (masks, before), (_, better) = map(tallies, (0.3, 0.2))
    expected = 100 * jaccard_score(truth.ravel(), masks.ravel(), average=None)
    assert pooled_iou(before, np.ones(20)) == pytest.approx(expected)
    low, high = gain_interval(before, np.roll(before, 1, 0))
    assert low < 0 < high < 3
    assert 0 < gain_interval(before, better)[0] < 12.8 < gain_interval(before, better)[1]
    assert gain_interval(before[:1], better[:1]) is None


@pytest.mark.parametrize(
    ("labelled", "overlap", "cars", "chosen", "words"),
    [
        (True, 51, 0.1, "adapted", "Adapting helped"),
        (True, 49, 0.1, "baseline", "did not help, so the baseline is kept"),
        (False, 55, 0.1, "adapted", "probably helped"),
        (False, 50, 0.1, "baseline", "no clear gain, so the baseline is kept"),
        (False, 70, 0.001, "baseline", "all but erased car"),
    ],
)
def test_baseline_is_kept_unless_adapting_helps(
    source_run, tmp_path, labelled, overlap, cars, chosen, words
):
    trials, classes = [], source_run.experiment().classes
    for name, own, share in (("baseline", 50, 0.1), ("other", overlap, cars)):
        run = RunDirectory(shutil.copytree(source_run.path, tmp_path / name))
        images = [[[own] * len(classes), [100] * len(classes)]] * 4
        run.tallies.write_text(json.dumps({"val" if labelled else "consistency": images}))
        shares = {f"predicted/share/{c}": share if c == "car" else 0.1 for c in classes}
        run.append(Record(120, 0, shares))
        trials.append(TrialState.read(0, run))
    comparison = compare(*trials, labelled)
    assert (comparison.chosen, comparison.gain) == (chosen, overlap - 50)
    assert words in comparison.verdict[0]


@pytest.mark.parametrize(
    ("renormalise", "overlap", "chosen"),
    [
        (False, 53, "baseline"),
        (False, 55, "adapted"),
        (True, 50, "adapted"),
        (True, 48, "baseline"),
    ],
)
def test_a_source_free_verdict(from_source, tmp_path, renormalise, overlap, chosen):
    settings = from_source | {"train.steps": 1, "model.renormalise": renormalise}
    trials = []
    for name, own in {"baseline": 50, "adapted": overlap}.items():
        run = train_here(tmp_path / name, "source-free", settings)
        images = [[[own] * len(run.experiment().classes), [100] * len(run.experiment().classes)]]
        run.tallies.write_text(json.dumps({"consistency": images * 4}))
        trials.append(TrialState.read(0, run))
    assert compare(*trials, False).chosen == chosen


@pytest.mark.ray
def test_from_folders_to_a_registered_model(scenes, small, tmp_path, monkeypatch):
    target = shutil.copytree(scenes / "night", tmp_path / "night")
    for label in (target / "labels").iterdir():
        label.write_bytes(b"never opened")
    arguments = ["adapt", scenes / "day", target, *as_arguments(small), "train.steps=40"]
    arguments += ["train.log_every=5"]
    arguments += ["--val", scenes / "val", "--out", "out", "--register", "night"]
    done = command(arguments, tmp_path)
    assert done.code == 0, done.stderr
    assert (done.outside, done.survivors) == ("", [])
    assert "Plan: test_resnet, frozen" in done.stderr
    assert "labels of the validation images chose" in done.stdout

    monkeypatch.setenv("RAYSEGDA_HOME", str(tmp_path / "home"))
    out, val = tmp_path / "out", scenes / "shards/val"
    result = json.loads((out / "result.json").read_text())
    models = out, "models:/night@champion", out / "baseline"
    chosen, registered, baseline = (api.evaluate(model, val).miou for model in models)
    assert chosen == registered == result["miou"]
    assert chosen - baseline == pytest.approx(max(result["comparison"]["gain"], 0))
    assert result["chosen"] == ("adapted" if chosen > baseline else "baseline")
    report = (out / "report.html").read_text()
    assert report.index("Did adapting help?") < report.index("Settings")

    again = api.adapt(scenes / "day", target, small, out=out, val=scenes / "val")
    assert again.chosen == result["chosen"]
    assert json.loads((out / "result.json").read_text()) == result
    with pytest.raises(InputError, match=r"plan\.minutes was 5"):
        api.adapt(scenes / "day", target, small, out=out, val=scenes / "val", minutes=9)


@pytest.mark.ray
def test_a_model_as_source_is_adapted_without_its_data(scenes, frozen, tmp_path):
    start = train_here(tmp_path / "start", "source-only", frozen | {"train.steps": 30})
    arguments = [start.path, scenes / "shards/unlabelled", "train.steps=12", "--out", "out"]
    done = command(["adapt", *arguments, "train.precision=fp32"], tmp_path)
    assert done.code == 0, done.stderr
    assert api.evaluate(tmp_path / "out/baseline", frozen["data.val"]).iou == start.result().iou
    assert "consistency went from" in done.stdout
