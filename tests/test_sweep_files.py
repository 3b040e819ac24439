"""Sweep files, ASHA's rungs, tables and reports, without a cluster."""

import csv
import re
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY, claimed

from raysegda import api
from raysegda.engine.run_directory import RunDirectory, Verdict
from raysegda.errors import InputError
from raysegda.sweep.asha import CooperativeAsha
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.spec import Asha


def plan(tmp_path, text, overrides=None):
    (tmp_path / "sweep.yaml").write_text(f"base: [prn, laptop]\n{text}")
    return api.plan_sweep(tmp_path / "sweep.yaml", overrides)


@pytest.mark.parametrize(
    "file", [*sorted(REPOSITORY.glob("sweeps/*.yaml")), REPOSITORY / "raysegda/demo.yaml"]
)
def test_packaged_sweeps_plan_without_data(file):
    assert len(api.plan_sweep(file).trials) >= 4


def test_grid_seeds_and_pinning(tmp_path):
    text = "seeds: [0, 1]\nspace:\n  contrast.weight: [0.1, 1]\n  data.crop: [64, [96, 64]]"
    trials = plan(tmp_path, text).trials
    assert [(t.config.contrast.weight, t.config.data.crop[0], t.config.seed) for t in trials] == [
        (weight, width, seed) for weight in (0.1, 1) for width in (64, 96) for seed in (0, 1)
    ]
    pinned = plan(tmp_path, text, {"contrast.weight": 3, "seed": 9, "train.steps": 80}).trials
    assert [(t.config.contrast.weight, t.config.seed, t.rungs) for t in pinned] == [
        (3, 9, [20, 40])
    ] * 2


def test_random_draws_are_repeatable_and_in_range(tmp_path):
    text = """samples: 200
space:
  optim.lr: {low: 1e-6, high: 1e-2, log: true}
  model.width: {low: 8, high: 32}"""
    trials = plan(tmp_path, text).trials
    assert trials == plan(tmp_path, text).trials
    rates = sorted(trial.config.optim.lr for trial in trials)
    assert 1e-6 <= rates[0] < 3e-5 < rates[100] < 3e-4 < rates[-1] <= 1e-2
    assert {trial.config.model.width for trial in trials} <= set(range(8, 33))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {prn.treshold: [0.5]}", "Did you mean prn.threshold?"),
        ("space: {prn.threshold: [0.5, 2]}", "less than or equal to 1"),
        ("space: {prn.threshold: 0.5}", "needs a list of values"),
        ("space: {prn.threshold: {low: 0.1, high: 1}}", "Add `samples: N`"),
        ("sampels: 3", "Did you mean samples?"),
        ("settings: {prn.enabled: false}\nspace: {prn.threshold: [0, 1]}", "has no effect"),
        ("settings: {train.steps: 4}\nspace: {contrast.weight: [0, 1]}", "not after warm-up"),
        (f"space: {{train.steps: {[*range(200)]}, model.width: {[*range(200)]}}}", "over 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_sweep_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(tmp_path, text)


def test_sweep_without_validation_labels_is_refused(tmp_path, tiny):
    plan(tmp_path, "space: {contrast.weight: [0, 1]}")
    with pytest.raises(InputError, match=r"Set data\.val"):
        api.sweep(
            tmp_path / "sweep.yaml", tiny | {"data.val": None, "train.steps": 40}, out=tmp_path
        )


def test_asha_remembers_its_rungs_after_a_restart(tmp_path):
    runs = {name: RunDirectory(tmp_path / name) for name in "abcd"}

    def judge(name, rung, miou):
        scheduler = CooperativeAsha(Asha(reduction=2, rungs=2), runs)
        result = {"rung": rung, "step": 10 * 2**rung, "miou": miou}
        trial = SimpleNamespace(config={"name": name})
        assert scheduler.on_trial_result(None, trial, result) == scheduler.CONTINUE
        return runs[name].verdicts()[result["step"]].go_on

    scores = [("a", 0, 30), ("a", 1, 50), ("b", 0, 20), ("c", 0, 26), ("c", 1, 49), ("d", 0, 25)]
    assert [judge(*score) for score in scores] == [True, True, False, True, False, False]


def test_report_of_a_broken_off_sweep_scores_only_finished_trials(tmp_path, tiny):
    nasty = "=<b>&_%|x"
    sweep = plan(tmp_path, f"seeds: [0, 1]\nspace: {{model.encoder: ['{nasty}', b, c]}}")
    directory = SweepDirectory(tmp_path / "out")
    directory.claim(sweep, "parent")
    runs = [claimed(directory.trial(t.name).path, "prn", tiny) for t in sweep.trials]
    for run, miou in zip(runs, (40.0, 44.0), strict=False):
        run.finish(1200, miou, dict.fromkeys(run.experiment().classes, miou), "sha")
        run.predictions.write_bytes(b"")
    runs[2].add_verdict(Verdict(300, 99.0, go_on=False))
    runs[3].error.write_text("<script>broken")
    runs[4].note_progress(77, 1.0)

    assert api.report(directory.path).state.best.name == "000-seed1"
    read = {path.name: path.read_text() for path in directory.path.glob("*.*")}
    trials = list(csv.DictReader(read["trials.csv"].splitlines()))
    assert [(row["status"], row["steps"]) for row in trials] == [
        *[("finished", "1200")] * 2,
        *[("stopped", "300"), ("failed", "0"), ("unfinished", "77"), ("pending", "0")],
    ]
    table = list(csv.DictReader(read["table.csv"].splitlines()))
    assert [row["miou"] for row in table] == ["42.0", "", ""]
    assert float(table[0]["miou_sd"]) == pytest.approx(8**0.5)
    assert table[0]["model.encoder"] == trials[0]["model.encoder"] == f"'{nasty}"
    assert r"=\<b\>\&\_%\|x | 42.00 ± 2.83 | 2" in read["table.md"]
    assert r"=\textless{}b\textgreater{}\&\_\%\textbar{}x & 42.00 $\pm$ 2.83" in read["table.tex"]
    assert nasty not in read["report.html"]
    assert "&lt;script&gt;broken" in read["report.html"]
    assert "99.0" not in read["table.md"] + read["table.tex"]
