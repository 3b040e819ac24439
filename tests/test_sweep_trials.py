"""Trials, forks, reuse and label-free scores, on real training but without a cluster."""

import sys
import threading

import numpy as np
import pytest
from helpers import CPU, claimed, experiment, train_here
from scipy.stats import entropy
from sklearn.metrics import confusion_matrix, jaccard_score

from raysegda.errors import TrainingError
from raysegda.runs.directory import RunDirectory
from raysegda.storage import provenance
from raysegda.storage.provenance import code_version
from raysegda.sweep import sharing
from raysegda.sweep.file import Asha
from raysegda.sweep.spec import Rungs
from raysegda.sweep.state import StoredSetting
from raysegda.sweep.trial import Schedule, SettingTrial
from raysegda.train.label_free import Reading, scores_of
from raysegda.train.loop import Loop


class HerePool:
    """Trains in this process, one task at a time. test_ray_tune.py has the real pool."""

    def __init__(self, failing=None):
        self.tasks, self.failing, self.lock = [], failing, threading.Lock()

    def follow(self, task):
        self.tasks.append(task.until)
        if task.run == self.failing:
            task.run.error.write_text("It blew up.")
            raise TrainingError
        with self.lock:
            Loop(task.run, CPU).train(task.until, task.evaluated)
        yield from ()


def trial_of(runs, **schedule):
    setting = StoredSetting("000", "swept", {}, [], runs)
    return SettingTrial(setting, Schedule("val/miou", **schedule))


@pytest.fixture
def seeds(tiny, tmp_path):
    settings = tiny | {"train.steps": 8, "train.evaluate_every": 3, "optim.lr": 3e-3}
    return [claimed(tmp_path / str(n), "source-only", settings | {"seed": n}) for n in range(3)]


def test_trial_reports_the_mean_of_each_evaluation_and_pauses_only_at_rungs(seeds):
    trial, pool = trial_of(seeds[:2], rungs=Rungs(Asha(rungs=1))), HerePool()
    results = list(trial.results(pool))
    for name, metric in {"score": "val/miou", "loss/source": "loss/source"}.items():
        first, second = (run.curve(metric) for run in seeds[:2])
        assert [r[name] for r in results] == [(first[s] + second[s]) / 2 for s in (3, 4, 6, 8)]
    assert first != second
    assert [(r["step"], r.get("rung_time"), r["done"]) for r in results] == [
        *[(3, None, False), (4, 1, False), (6, None, False), (8, None, True)]
    ]
    assert pool.tasks == [4, 4, None, None]
    assert list(trial.results(None)) == results


def test_decision_holds_on_resuming_and_for_a_further_seed(seeds):
    trial = trial_of(seeds[:2], stops_anywhere=True)
    results = trial.results(HerePool())
    assert trial.goes_on(next(results), stop=False)
    assert not trial.goes_on(next(results), stop=True)

    again, pool = trial_of(seeds, stops_anywhere=True), HerePool()
    assert [again.goes_on(r, stop=r["step"] == 3) for r in again.results(pool)] == [True, False]
    progress = [run.progress() for run in seeds]
    assert [(p.status, p.steps) for p in progress] == [("stopped", n) for n in (6, 6, 0)]
    assert pool.tasks == []


@pytest.mark.parametrize(("rungs", "other"), [(0, "finished"), (1, "failed")])
def test_failed_seed_takes_the_others_along_only_before_a_rung(seeds, rungs, other):
    with pytest.raises(TrainingError, match="It blew up"):
        list(trial_of(seeds[:2], rungs=Rungs(Asha(rungs=rungs))).results(HerePool(seeds[0])))
    assert [run.progress().status for run in seeds[:2]] == ["failed", other]


@pytest.mark.parametrize(
    ("presets", "fixed", "key", "values", "inherited"),
    [
        ("dtst", {"teacher.max_interval": 1}, "tcr.interval", [2, 3, 5], [0, 2, 3]),
        ("dtst", {"tcr.keep": 0}, "teacher.max_interval", [5, 3], [0, 2]),
        ("dacs", {"teacher.update": "interval"}, "teacher.interval", [4, 6], [0, 3]),
        ("dacs", {}, "teacher.momentum", [0.76, 0.99], [0, 2]),
        ("prn", {"optim.warmup": 0.4}, "prn.replace_noisy", [True, False], [0, 3]),
        ("prn", {}, "prn.threshold", [0.1, 0.9], [0, 0]),
    ],
)
def test_forked_runs_end_with_the_weights_of_separate_ones(
    presets, fixed, key, values, inherited, tiny, from_source, tmp_path
):
    settings = (
        (from_source if presets == "dtst" else tiny)
        | fixed
        | {"train.steps": 7, "pseudo.threshold": 0}
    )
    runs = {str(v): claimed(tmp_path / str(v), presets, settings | {key: v}) for v in values}
    prefixes = sharing.shared_prefixes({n: run.experiment() for n, run in runs.items()})
    for name, run in runs.items():
        places = {step: tmp_path / prefix for step, prefix in prefixes[name].items()}
        list(trial_of([run], forks={name: places}).results(HerePool()))
    assert [run.inheritance().steps for run in runs.values()] == inherited
    assert len({run.result().weights_sha256 for run in runs.values()}) == len(values)
    assert (
        run.result()
        == train_here(tmp_path / "alone", presets, settings | {key: values[-1]}).result()
    )


def test_finished_run_is_reused_only_for_the_same_config_seed_data_and_code(
    tiny, tmp_path, monkeypatch
):
    done = train_here(tmp_path / "done", "dacs", tiny)
    sharing.offer(done)
    again = claimed(tmp_path / "again", "dacs", tiny | {"train.log_every": 3})
    assert sharing.reuse(again)
    assert (again.result(), again.model.read_bytes()) == (done.result(), done.model.read_bytes())
    for change in ({"seed": 1}, {"optim.lr": 0.1}, {"data.val": tiny["data.source"]}):
        assert sharing.run_key(experiment("dacs", tiny | change)) != sharing.run_key(
            done.experiment()
        )
    with monkeypatch.context() as patched:
        patched.setattr(provenance, "_own_version", lambda: "newer")
        assert not sharing.reuse(claimed(tmp_path / "newer", "dacs", tiny))
    done.model.unlink()
    assert not sharing.reuse(claimed(tmp_path / "gone", "dacs", tiny))


PART = """
from raysegda.parts.base import Part
from helping import weights

class Mine(Part):
    def losses(self, group, view, output):
        return {"mine": weights.MINE * output.logits.square().mean()}
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (folder := tmp_path / "code").joinpath("helping").mkdir(parents=True)
    files = {"my_part.py": PART, "helping/__init__.py": "", "deeper.py": "import torch\nX = 1"}
    files["helping/weights.py"] = "from deeper import X as MINE"
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("my_part", "helping", "helping.weights", "deeper"):
        sys.modules.pop(name, None)


def test_run_is_not_reused_once_its_plug_in_is_edited(plugin, tiny, tmp_path):
    settings = tiny | {"parts": [{"class": "my_part:Mine"}]}
    sharing.offer(train_here(tmp_path / "done", "source-only", settings))
    assert sharing.reuse(claimed(tmp_path / "same", "source-only", settings))
    (plugin / "deeper.py").write_text("X = 2")
    assert not sharing.reuse(claimed(tmp_path / "edited", "source-only", settings))
    # As when its sweep is repeated: the old run does not pass for one of the new code.
    sharing.offer(claimed(tmp_path / "done", "source-only", settings))
    assert not sharing.reuse(RunDirectory(tmp_path / "edited"))


@pytest.mark.parametrize("file", ["my_part.py", "helping/__init__.py", "deeper.py"])
def test_version_follows_each_module_that_a_plug_in_leads_to(plugin, file):
    before = code_version("my_part:Mine")
    (plugin / "unrelated.py").write_text("Y = 1")
    assert code_version("my_part:Mine") == before
    (plugin / file).write_text((plugin / file).read_text() + "\nY = 1")
    assert code_version("my_part:Mine") != before


@pytest.mark.parametrize(
    "text",
    [
        "X = float(open('weight.txt').read())",
        "from importlib import import_module",
        "from os import environ",
        "import numpy\nX = numpy.load('prior.npy')",
        "def later():\n    import not_on_this_path",
    ],
)
def test_code_that_depends_on_more_than_its_source_is_never_the_same(plugin, text):
    (plugin / "deeper.py").write_text(text)
    assert code_version("my_part:Mine") != code_version("my_part:Mine")


def test_encoder_of_the_user_counts_as_a_plug_in(plugin, tiny):
    settings = tiny | {"model.encoder": "deeper:Mine", "model.pretrained": False}
    resolved = experiment("source-only", settings)
    before = sharing.run_key(resolved)
    assert sharing.run_key(resolved) == before
    (plugin / "deeper.py").write_text("X = 2")
    assert sharing.run_key(resolved) != before


def reading(probabilities, second):
    matrix = confusion_matrix(probabilities.argmax(1), second, labels=range(4))
    return Reading(probabilities.mean(0), entropy(probabilities, axis=1).mean(), 4.0, matrix)


def test_label_free_scores_follow_their_definitions_and_shut_out_collapsed_models():
    rng = np.random.default_rng(0)
    sound = rng.dirichlet([0.1] * 4, 500)
    second = np.where(rng.random(500) < 0.2, 0, sound.argmax(1))
    scores = scores_of(
        [reading(sound, second)], np.array([[3, 1, 0, 0], [0, 4, 0, 0], *[[0] * 4] * 2])
    )
    consistency = 100 * jaccard_score(sound.argmax(1), second, average="macro")
    information = entropy(sound.mean(0)) - entropy(sound, axis=1).mean()
    expected = {"consistency": consistency, "information": 100 * information / np.log(4)}
    expected |= {"snd": 400 / np.log(100), "source": 77.5, "combined": (77.5 * consistency) ** 0.5}
    assert scores == pytest.approx(expected)

    one_class, one_guess = np.eye(4)[[0] * 500], rng.dirichlet([500] * 4, 500)
    for collapsed in (one_class, one_guess):
        assert set(scores_of([reading(collapsed, collapsed.argmax(1))], None).values()) == {0}
    two_classes = np.eye(4)[[0, 1] * 250]
    narrow = scores_of([reading(two_classes, two_classes.argmax(1))], None)
    assert all(narrow[name] < scores[name] for name in narrow)


def test_label_free_scores_do_not_depend_on_target_labels(tiny, scenes, tmp_path):
    def scores(name, target):
        settings = tiny | {
            "data.target": target,
            "data.val": None,
            "train.steps": 30,
            "optim.lr": 3e-3,
        }
        final = train_here(tmp_path / name, "dacs", settings).final_metrics()
        return {key: value for key, value in final.items() if key.startswith("label_free/")}

    without = scores("a", scenes / "shards/unlabelled")
    assert without == scores("b", scenes / "shards/night")
    assert len(without) == 5 and min(without.values()) > 0
