"""Sweep files, and the trials that they stand for."""

import json
import math
import re
import statistics

import numpy as np
import pytest
from helpers import REPOSITORY
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining
from typer.testing import CliRunner

from raysegda import api, jobs
from raysegda.cli import app
from raysegda.config.loading import parse_overrides
from raysegda.config.rules import check_combination
from raysegda.errors import InputError
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.search import Proposer

SWEEPS = REPOSITORY / "sweeps"
OWN_DATA = {"data.source": "day", "data.target": "night", "data.val": "val"}


def plan(tmp_path, text, overrides=None):
    (tmp_path / "sweep.yaml").write_text(f"base: [prn, laptop]\n{text}")
    return api.plan_sweep(tmp_path / "sweep.yaml", overrides)


@pytest.mark.parametrize("file", sorted(SWEEPS.glob("[djp]*.yaml")), ids=lambda file: file.stem)
def test_packaged_sweep_plans_without_data_and_scales_down(file):
    result = CliRunner().invoke(app, ["sweep", str(file), "--dry-run"], catch_exceptions=False)
    assert re.search(r"\d trials, [\d,]+ steps at most.\nEach takes 1 worker", result.stdout)
    sweep = api.plan_sweep(file, {"data.root": "shards"})
    for trial in sweep.trials:
        check_combination(trial.config)
    if published := sweep.file.layout.published:
        found = [figure for setting in sweep.planned if (figure := sweep.published(setting))]
        assert sorted(f["miou"] for f in found) == sorted(f.miou for f in published.figures)
        assert not any(map(sweep.rungs, sweep.planned))

    small = api.plan_sweep(file, OWN_DATA | {"train.steps": 200}, ["laptop"])
    assert not any(map(small.published, small.planned))
    for config in (trial.config for trial in small.trials):
        check_combination(config)
        assert (config.train.steps, config.data.benchmark, config.plan.minutes) == (200, None, 5)
        assert config.tcr.interval == "auto" or 10 <= config.tcr.interval <= 50


def test_tables_scale_intervals_and_train_each_source_once():
    table5 = api.plan_sweep(SWEEPS / "dtst-table5.yaml", OWN_DATA, ["laptop"])
    assert table5.file.space.axes["tcr.interval"] == [100, 150, 200, 250]
    assert [setting.name for setting in table5.planned[:2]] == ["source-dg", "000"]
    table6 = api.plan_sweep(SWEEPS / "dtst-table6.yaml", {"sources.train.steps": 7})
    sources = [s.configs[0] for s in table6.planned if s.role == "source"]
    assert [(c.data.benchmark[:3], c.train.steps, c.dsu.probability) for c in sources] == [
        ("gta", 7, 0.5),
        ("syn", 7, 0.5),
    ]
    given = OWN_DATA | {"model.init": "mine", "space.teacher.max_interval": [5, 9], "seed": 0}
    assert [t.name for t in api.plan_sweep(SWEEPS / "dtst-table6.yaml", given).trials] == [
        "000-seed0",
        "001-seed0",
    ]


def test_override_does_not_blur_the_rows_of_an_ablation():
    rows = {"space.variant": ["4 noise mask", "8 everything"], "contrast.weight": 0.3}
    sweep = api.plan_sweep(SWEEPS / "prn-table3.yaml", rows)
    assert [setting.configs[0].contrast.weight for setting in sweep.planned] == [0, 0.3]


def test_rungs_wait_for_warm_up_and_for_the_setting_to_act(tmp_path):
    def rungs(text):
        sweep = plan(tmp_path, f"asha: {{rungs: 5}}\nsettings: {{tcr.keep: 0.5}}\nspace: {text}")
        return sweep.rungs(sweep.planned[0])

    assert rungs("{contrast.weight: [0, 1]}") == [62, 125, 250, 500]
    assert rungs("{tcr.interval: [100, 250, 900]}") == [500]


def test_optuna_proposes_near_the_best_and_the_same_after_a_resume(tmp_path):
    space = {"optim.lr": tune.loguniform(1e-6, 1), "data.crop": tune.choice([64, (96, 64)])}
    sweep = api.plan_sweep({"base": "prn", "space": space, "search": "optuna", "samples": 30})

    def score(point):
        return -abs(math.log10(point["optim.lr"]) + 4) + (point["data.crop"] == 64)

    def proposal(proposer, tried):
        for point in tried:
            proposer.on_trial_complete("", point, {"score": score(point), "finished": True}, False)
        return proposer.propose("", tried)

    proposer, tried = Proposer(sweep, ""), [setting.values for setting in sweep.swept]
    for _ in range(sweep.proposals):
        tried.append(proposal(proposer, tried))
    assert proposal(Proposer(sweep, ""), tried[-2::-1]) == tried[-1]
    assert len(set(map(repr, tried))) == 30
    by_chance = statistics.median(map(score, sweep.file.space.draws(200, 1)))
    assert statistics.median(map(score, tried[-12:])) > by_chance + 0.5


def test_directory_keeps_its_names_when_values_are_added_and_refuses_their_removal(tmp_path):
    directory, first = (
        SweepDirectory(tmp_path / "out"),
        plan(tmp_path, "space: {mic.weight: [1, 3]}"),
    )
    directory.describe(first, first.planned, {}, False)
    wider = directory.continued(plan(tmp_path, "seeds: [0, 1]\nspace: {mic.weight: [1, 2, 3]}"))
    assert {s.name: s.values["mic.weight"] for s in wider.planned} == {"000": 1, "001": 3, "002": 2}
    with pytest.raises(InputError, match=r"(?s)seed=0.*mic\.weight=3"):
        directory.continued(plan(tmp_path, "seeds: [1]\nspace: {mic.weight: [1, 2]}"))


def test_variants_keep_their_names_as_typed_also_in_a_directory_of_the_release(tmp_path):
    text = """variants: {1.10: {}, 1.1: {}, 010: {}, true: {}, 2024-01-01: {}}
published: {source: a paper, figures: [{variant: 1.10, miou: 5}]}"""
    sweep = plan(tmp_path, text)
    assert sweep.file.space.axes["variant"] == ["1.10", "1.1", "010", "true", "2024-01-01"]
    assert [bool(sweep.published(setting)) for setting in sweep.planned[:2]] == [True, False]
    sweep = plan(tmp_path, text, parse_overrides(["space.variant=[010, 1.10]"]))
    assert [setting.values["variant"] for setting in sweep.planned] == ["010", "1.10"]

    sweep = plan(tmp_path, "variants: {010: {}, 1.10: {}}")
    (directory := SweepDirectory(tmp_path / "out")).describe(sweep, sweep.planned, {}, False)
    content = json.loads((file := directory.path / "sweep.json").read_text())
    for entry, name in zip(content["settings"], ["10", "1.1"], strict=True):
        entry["values"]["variant"] = name
    file.write_text(json.dumps(content | {"format_version": 1}))
    assert directory.continued(sweep).planned == sweep.planned


def test_packaged_sweep_runs_by_name_unless_that_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials = api.plan_sweep(SWEEPS / "prn-table3.yaml").trials
    for name in ("prn-table3", "sweeps/prn-table3.yaml"):
        assert api.plan_sweep(name).trials == trials
        assert jobs._packed(name, tmp_path, tmp_path / "sent") == name
    (tmp_path / "prn-table3").write_text("base: prn")
    assert len(api.plan_sweep("prn-table3").trials) == 1
    with pytest.raises(InputError, match=r"Did you mean dtst-figure3\?"):
        api.plan_sweep("dtst-fig3")


def test_dict_with_tune_spaces_plans_as_the_file_does(tmp_path):
    text = """samples: 9
seeds: [0, 1]
space: {optim.lr: {low: 1e-5, high: 1e-3, log: true}, mic.weight: [1, 2], model.width: [8, 16]}"""
    space = {
        "optim.lr": tune.loguniform(1e-5, 1e-3),
        "mic.weight": tune.grid_search([1, 2]),
        "model.width": tune.choice(np.array([8, 16])),
    }
    given = {"base": ("prn", "laptop"), "samples": 9, "seeds": (0, 1), "space": space}
    assert api.plan_sweep(given).trials == plan(tmp_path, text).trials


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"scheduler": PopulationBasedTraining(hyperparam_mutations={"a": [1]})}, "only stop"),
        ({"scheduler": HyperBandScheduler()}, "only stop"),
        ({"scheduler": ASHAScheduler(metric="accuracy")}, "report no accuracy"),
        ({"search_alg": "optuna"}, "Tune's own objects"),
        ({"callbacks": [print]}, "Tune's own objects"),
    ],
)
def test_what_tune_could_not_do_is_refused_before_anything_is_made(tmp_path, tuning, message):
    with pytest.raises(InputError, match=message):
        api.sweep("laptop", out=tmp_path / "out", **tuning)
    assert list(tmp_path.iterdir()) == []


def test_laptop_and_demo_sweeps_use_asha():
    for file in (SWEEPS / "laptop.yaml", REPOSITORY / "raysegda/demo.yaml"):
        sweep = api.plan_sweep(file)
        assert len(sweep.swept) >= 4 and all(map(sweep.rungs, sweep.swept))


def test_grid_seeds_and_pinning(tmp_path):
    text = "seeds: [0, 1]\nspace:\n  contrast.weight: [0.1, 1]\n  data.crop: [64, [96, 64]]"
    trials = plan(tmp_path, text).trials
    assert [(t.config.contrast.weight, t.config.data.crop[0], t.config.seed) for t in trials] == [
        (weight, width, seed) for weight in (0.1, 1) for width in (64, 96) for seed in (0, 1)
    ]
    pinned = plan(tmp_path, text, {"contrast.weight": 3, "seed": 9, "train.steps": 80}).trials
    assert [(t.config.contrast.weight, t.config.seed) for t in pinned] == [(3, 9)] * 2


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
        ("space: {optim.lr: {low: 1.0e-4, high: 1.001e-4}}\nsamples: 10000", "fewer than 10,000"),
        ("sampels: 3", "Did you mean samples?"),
        ("settings: {prn.enabled: false}\nspace: {prn.threshold: [0, 1]}", "has no effect"),
        ("space: {train.log_every: [1, 2]}", "changes no result"),
        ("variants: {a: {settings: {prn.enable: true}}}", "Did you mean prn.enabled?"),
        ("settings: {model.init: 'source:none'}", "has no source none"),
        ("asha: {rungs: 1}\npublished: {source: x, figures: []}", "every cell is a finished run"),
        (f"space: {{train.steps: {[*range(200)]}, model.width: {[*range(200)]}}}", "over 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_sweep_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(tmp_path, text)
