"""ASHA, forks, reuse and label-free scores, on real training but without a cluster."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import CPU, claimed, experiment, train_here
from scipy.stats import entropy
from sklearn.metrics import confusion_matrix, jaccard_score

from raysegda.config.loading import as_settings
from raysegda.config.rules import why_unused
from raysegda.runs.directory import Record, RunDirectory
from raysegda.sweep import sharing
from raysegda.sweep.asha import RecordedAsha
from raysegda.sweep.file import Asha
from raysegda.sweep.job import Job, Member
from raysegda.train.label_free import Reading, scores_of
from raysegda.train.loop import Loop


def train(leg):
    Loop(leg.run, CPU).train(leg.until, leg.evaluated)


def test_asha_judges_the_mean_of_the_seeds_and_remembers_after_a_restart(tmp_path):
    jobs = []

    def judged(name, curves):
        members = [Member(RunDirectory(tmp_path / f"{name}{seed}"), {}) for seed in range(2)]
        job, legs = Job(name, members, {0: 10, 1: 20}, "val/miou"), []
        scheduler, trial = RecordedAsha(Asha(rungs=2), jobs), SimpleNamespace(config={"job": job})
        jobs.append(job)

        def scripted(leg):
            legs.append(leg.until)
            if leg.until:
                leg.run.path.mkdir(exist_ok=True)
                score = curves[job.runs.index(leg.run)][leg.until // 20]
                leg.run.append(Record(leg.until, 0, {"val/miou": score}))

        job.carry_out(
            scripted,
            lambda rung, score: scheduler.on_trial_result(
                None, trial, {"rung": rung, "score": score}
            ),
        )
        return legs

    assert judged("a", [(30, 50), (30, 50)]) == [10, 10, 20, 20, None, None]
    assert judged("b", [(39, 99), (1, 99)]) == [10, 10]
    assert judged("c", [(2, 49), (50, 49)]) == [10, 10, 20, 20]
    assert [run.progress().status for run in jobs[1].runs] == ["stopped"] * 2


@pytest.mark.parametrize(
    ("presets", "fixed", "key", "values", "inherited"),
    [
        ("dtst", {"teacher.max_interval": 1}, "tcr.interval", [2, 3, 5], [0, 2, 3]),
        ("dtst", {"tcr.keep": 0}, "teacher.max_interval", [5, 3], [0, 2]),
        ("dacs", {"teacher.update": "interval"}, "teacher.interval", [4, 6], [0, 3]),
        ("dacs", {}, "teacher.momentum", [0.76, 0.99], [0, 2]),
        ("prn", {"optim.warmup": 0.4}, "prn.replace_noisy", [True, False], [0, 3]),
        ("prn", {"optim.warmup": 0.4}, "contrast.refined", [True, False], [0, 3]),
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
    prefixes = sharing.shared_prefixes({n: run.experiment() for n, run in runs.items()}, [key])
    for name, run in runs.items():
        places = {step: tmp_path / prefix for step, prefix in prefixes[name].items()}
        Job(name, [Member(run, places)], {}, "val/miou").carry_out(train, None)
    assert [run.inheritance().steps for run in runs.values()] == inherited
    assert len({run.result().weights_sha256 for run in runs.values()}) == len(values)
    assert (
        run.result()
        == train_here(tmp_path / "alone", presets, settings | {key: values[-1]}).result()
    )
    assert run.saved_steps() == []


# Another valid value for each key that can be without effect.
OTHER = {
    "teacher.momentum": 0.5, "teacher.gamma": 0.5, "teacher.interval": 2, "teacher.max_interval": 2,
    "teacher.score": "entropy", "pseudo.threshold": 0.1, "pseudo.score_momentum": 0.1,
    "pseudo.margins": [0.2] * 4, "mix.classmix": False, "mix.jitter": 0, "mix.blur": 1,
    "strong_view.cutout": 1, "prn.source_weight": 2, "prn.replace_noisy": False,
    "contrast.refined": False, "contrast.samples": 9, "fourier.band": 0.3, "mic.ratio": 0.1,
    "rare_class.temperature": 9, "tcr.interval": 3, "model.dilations": [3],
    "data.max_class_share": 0.1, "data.source_size": 70,
}  # fmt: skip


@pytest.mark.parametrize("presets", ["source-only", "dacs", "prn", "dtst"])
def test_keys_that_reuse_ignores_change_no_weight(presets, tiny, from_source, tmp_path):
    settings = from_source | {"mic.weight": 1} if presets == "dtst" else tiny
    first = train_here(tmp_path / "first", presets, settings)
    config = first.experiment().config
    idle = {key: value for key, value in OTHER.items() if why_unused(config, key)}
    assert idle and OTHER.keys() <= as_settings(config).keys()
    second = train_here(tmp_path / "second", presets, settings | idle)
    assert second.result() == first.result()
    assert sharing.run_key(second.experiment()) == sharing.run_key(first.experiment())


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
        patched.setattr(sharing, "_software", lambda: ["newer"])
        assert not sharing.reuse(claimed(tmp_path / "newer", "dacs", tiny))
    done.model.unlink()
    assert not sharing.reuse(claimed(tmp_path / "gone", "dacs", tiny))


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
