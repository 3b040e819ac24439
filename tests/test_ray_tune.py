"""Tune's own schedulers, searchers and callbacks, through `api.sweep` on one real cluster."""

import csv
import json
from pathlib import Path

import pytest
from helpers import train_here
from optuna.storages import InMemoryStorage
from ray import tune
from ray.tune.logger import CSVLoggerCallback
from ray.tune.schedulers import MedianStoppingRule
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch

from raysegda import api
from raysegda.api.sweeps import run_planned
from raysegda.runtime.cluster import ray_session
from raysegda.sweep.search import Proposer
from raysegda.sweep.spec import Tuning, load_sweep
from raysegda.sweep.state import Choice
from raysegda.tracking.store import Store

pytestmark = pytest.mark.ray

GOOD, TOO_LOW = 3e-3, 1e-9
BASE = {"base": ["source-only", "laptop"], "concurrent": 1}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_session():
        yield


@pytest.fixture
def settings(tiny):
    """Scored on the day scenes, which a good rate learns in so few steps."""
    return tiny | {"train.steps": 60, "train.evaluate_every": 20, "data.val": tiny["data.source"]}


def ends(outcome):
    return [(trial.progress.status, trial.progress.steps) for trial in outcome.state.trials]


def test_median_rule_stops_a_trial_and_a_logger_hears_every_evaluation(settings, tmp_path):
    def sweep(rates):
        return api.sweep(
            BASE | {"space": {"optim.lr": rates}},
            settings,
            out=tmp_path / "out",
            scheduler=MedianStoppingRule("step", grace_period=40, min_samples_required=1),
            callbacks=[CSVLoggerCallback()],
        )

    outcome = sweep([GOOD, TOO_LOW, 1e30])
    assert ends(outcome)[:2] == [("finished", 60), ("stopped", 40)]
    results, (good, stopped, _) = outcome.results, outcome.state.trials
    assert [result.config for result in results] == [{"optim.lr": r} for r in (GOOD, TOO_LOW, 1e30)]
    assert results.get_best_result().metrics["score"] == good.progress.miou
    assert "002-seed0 failed: loss/" in str(*results.errors)
    for result, trial in zip(results, [good, stopped], strict=False):
        rows = csv.DictReader(Path(result.path, "progress.csv").read_text().splitlines())
        assert {int(row["step"]): float(row["score"]) for row in rows} == trial.run.curve()
    alone = train_here(tmp_path / "alone", "source-only", settings | {"optim.lr": GOOD})
    assert good.run.result().weights_sha256 == alone.result().weights_sha256
    # The run never paused, and nothing of it was trained after the decision.
    assert (list(stopped.run.curve()), stopped.run.saved_steps()) == ([20, 40], [])

    # A new scheduler learns the past, and so can stop the first trial that it sees train.
    records = good.run.records()
    outcome = sweep([GOOD, TOO_LOW, 1e30, 2 * TOO_LOW])
    assert ends(outcome)[::3] == [("finished", 60), ("stopped", 40)]
    assert (len(outcome.results), good.run.records()) == (4, records)


@pytest.mark.slow
def test_optuna_learns_seed_means_and_a_finished_sweep_has_results(settings, tmp_path):
    file = BASE | {"space": {"optim.lr": tune.loguniform(1e-4, 1e-2)}, "samples": 2}
    file |= {"seeds": [0, 1], "baseline": "source-only", "keep_models": 2}
    settings |= {"train.steps": 40}
    out = tmp_path / "what?/a%20b"
    storage = InMemoryStorage()
    searcher = OptunaSearch(points_to_evaluate=[{"optim.lr": 0.002}], seed=0, storage=storage)
    outcome = api.sweep(file, settings, out=out, search_alg=searcher)
    cells = outcome.state.cells
    means = [sum(trial.progress.miou for trial in cell.trials) / 2 for cell in cells]
    assert len(set(means)) == 3
    assert cells[1].values == {"optim.lr": 0.002}
    assert [trial.value for trial in storage.get_all_trials(0)] == means[1:]
    assert [result.metrics["score"] for result in outcome.results] == means
    assert all(Path(result.path).is_relative_to(out) for result in outcome.results)
    winners = cells[means.index(max(means))].trials
    assert [trial for trial in outcome.state.trials if trial.run.model.exists()] == winners

    client = Store().client
    parent = client.get_run(winners[0].run.mlflow_run_id()).data.tags["mlflow.parentRunId"]
    assert client.get_run(parent).data.metrics == {"best_miou": outcome.state.best.progress.miou}

    planned = load_sweep(file, settings, tuning=Tuning(search_alg=OptunaSearch()))
    choice = Choice(outcome.state.ranked[1].name, "being second", {"chosen": "second"})
    again = run_planned(planned, out, choose=lambda state: choice)
    assert [r.config for r in again.results] == [r.config for r in outcome.results]
    assert [list(r.metrics_dataframe["step"]) for r in again.results] == [[20, 40]] * 3
    result = json.loads((out / "result.json").read_text())
    assert (result["chosen"], result["miou"]) == ("second", again.state.ranked[1].progress.miou)
    table = client.load_table(client.get_run(parent).info.experiment_id, "table.json", [parent])
    assert list(map(float, table["miou"])) == means


def test_basic_variant_generator_gives_its_points_first_and_none_twice(tmp_path):
    generator = BasicVariantGenerator([{"optim.lr": 0.3}], random_state=0)
    file = BASE | {"space": {"optim.lr": [0.1, 0.2, 0.3]}, "settings": {"data.val": "v"}}
    sweep, tried = load_sweep(file, tuning=Tuning(search_alg=generator)), []
    proposer = Proposer(sweep, str(tmp_path))
    for _ in range(sweep.proposals):
        tried.append(proposer.propose("id", tried))
    assert tried[0] == {"optim.lr": 0.3}
    assert sorted(point["optim.lr"] for point in tried) == [0.1, 0.2, 0.3]
