"""`raysegda doctor`, and the check that trials fit on the card that they share."""

import json
import math
import socket
import tempfile
from functools import partial
from pathlib import Path

import pytest
import ray
from helpers import CPU, REPOSITORY, as_arguments, command, experiment
from local import LocalCluster
from mlflow import MlflowClient

from raysegda import api
from raysegda.doctor.estimate import SWEEP_SECONDS, TRIAL_SECONDS, total_parts
from raysegda.doctor.findings import Mode
from raysegda.doctor.machine import check_storage
from raysegda.doctor.node import recommended
from raysegda.doctor.subject import read_subject
from raysegda.doctor.tracking import check_tracking
from raysegda.errors import InputError
from raysegda.models import devices
from raysegda.runtime.capacity import Slots
from raysegda.runtime.cluster import ray_session
from raysegda.storage.provenance import code_version
from raysegda.tracking.store import Store
from raysegda.train.agreement import TOLERANCE, against_cpu, difference
from raysegda.train.costs import Costs
from raysegda.train.measuring import Measurement, measure
from raysegda.train.probe import Pace

MEASURED = Measurement(2, Pace(1, 0.25, 0.1, 3), Costs(40, 6, 5, 20, 0.5), [], 1, 1, 1)


def test_estimate_counts_each_thing_as_often_as_a_run_does_it(tiny):
    schedule = {"train.steps": 100, "train.evaluate_every": 30, "train.checkpoint_every": 50}
    settings = {"teacher.start": 0.2, "tcr.keep": 0.5, "tcr.interval": 30}
    config = experiment("self-training", tiny | schedule | settings).config
    one = {
        "steps": 20 * 0.25 + 80 * 1 + 3,
        "loading": 100 * 0.1 / 2,
        "scoring": 4 * 5 + 6 + 2 * 3,  # after 30, 60, 90 and 100; TCR before 20, 50 and 80
        "saving": 4 * 0.5,
        "starting": 2,
    }
    found = total_parts([(config, 1, MEASURED)], Slots(1, 1, 2, 0, 2), 1, 10)
    assert found == pytest.approx(one | {"starting": 12, "filling the cache": 60})
    # Five trials take three rounds on two GPUs, whose readers keep up.
    found = total_parts([(config, 5, MEASURED)], Slots(2, 1, 2, 1, 2), 1, 10)
    each = sum(one.values()) - one["loading"] + TRIAL_SECONDS
    assert sum(found.values()) == pytest.approx(3 * each + 10 + SWEEP_SECONDS + 60)


@pytest.mark.parametrize(
    ("modes", "best"),
    [
        ([(True, 100), (True, 80), (True, 60)], "2"),
        ([(True, 100), (True, 80), (False, 60)], "1"),
        ([(True, 100), (True, 98), (None, None)], "0"),
        ([(False, 100), (True, 50), (True, 40)], None),
    ],
)
def test_the_fastest_mode_that_agrees_is_recommended(modes, best):
    found = [Mode("", str(n), "", agrees, 1, 1, total) for n, (agrees, total) in enumerate(modes)]
    assert recommended(found) == best


def test_a_wrong_loss_or_gradient_disagrees(frozen):
    found, expected = against_cpu(experiment("prn", frozen | {"train.precision": "bf16"}), CPU)
    assert 0 < difference(found, expected)[0] < TOLERANCE
    for name in ("loss/source", "loss/prn_source_ce", "gradient"):
        for factor in (2, math.nan):
            gap, worst = difference([s | {name: factor * s[name]} for s in found], expected)
            assert gap > TOLERANCE and worst == name


def test_a_sweep_is_grouped_by_cost_and_needs_neither_data_nor_its_source_model(tiny, tmp_path):
    (file := tmp_path / "s.yaml").write_text(
        "base: [dtst, laptop]\nsettings: {model.init: 'source:a'}\nseeds: [0, 1]\n"
        "sources: {a: {base: [source-only, laptop]}}\nspace: {tcr.keep: [0, 0.3, 0.6]}"
    )
    settings = {key: value for key, value in tiny.items() if "/shards/" not in str(value)}
    (scratch := tmp_path / "scratch").mkdir()
    subject = read_subject([file], settings, scratch)
    found = [(g.trials, g.experiment.config.tcr.keep) for g in subject.groups]
    assert found == [(4, 0.3), (2, 0), (1, 0)] and "generated scenes" in subject.notes[0]
    measured = measure(subject.groups[0].experiment, False, 1, 0)
    assert min(vars(measured.costs)[key] for key in ("reading", "survey", "evaluation")) > 0
    assert measured.losses[0]["loss/target"] > 0


def test_tracking_is_tried_and_left_as_it_was(tmp_path, monkeypatch):
    assert check_tracking().status == "ok" and not (tmp_path / "home").exists()
    store = Store()
    assert check_tracking().status == "ok"
    assert MlflowClient(store.uri).search_runs([store.experiment_id]) == []
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@{address}")
        check = check_tracking()
    assert check.status == "failed" and address in check.detail and "secret" not in check.detail


def test_missing_files_and_an_unusable_cache_are_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path / "file/cache"))
    files, cache = check_storage([str(tmp_path / "gone")], code_version())
    assert (files.status, cache.status) == ("failed", "warning")
    assert "gone" in files.detail and "RAYSEGDA_CACHE" in cache.detail


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"configs": "prm"}, "Did you mean prn"),
        ({"overrides": {"train.step": 1}}, "train.steps"),
        ({"minutes": math.nan}, "--minutes"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        api.doctor(**arguments)


@pytest.mark.slow
def test_each_kind_of_node_is_examined(tmp_path):
    with tempfile.TemporaryDirectory(prefix="rsd-", ignore_cleanup_errors=True) as folder:
        cluster = LocalCluster(Path(folder))
        try:
            cluster.start_head(include_dashboard=False)
            for cpus in (1, 1, 2):
                cluster.add_node(cpus)
            arguments = ["doctor", "--json", "--minutes", "0"]
            done = command(arguments, tmp_path, variables=cluster.variables)
        finally:
            cluster.close()
    record = json.loads(done.stdout)
    assert (done.code, record["ok"], done.outside) == (0, True, ""), record
    assert sorted((n["resources"]["CPU"], n["count"]) for n in record["nodes"]) == [(1, 2), (2, 1)]
    assert all(node["estimate_seconds"] > 0 for node in record["nodes"])


@pytest.mark.slow
def test_the_real_compiler_gives_eagers_losses(frozen, tmp_path):
    arguments = ["doctor", "self-training", "laptop", *as_arguments(frozen), "teacher.start=0"]
    done = command([*arguments, "--json", "--minutes", "6"], tmp_path)
    (node,) = json.loads(done.stdout)["nodes"]
    agrees = {mode["name"]: mode["agrees"] for mode in node["modes"]}
    assert agrees["eager"] and agrees["compiled"], node["modes"]
    # Four steps never earn the compiler's time back.
    assert node["recommended"] == "train.compile=false"
    assert (done.code, done.outside, done.survivors) == (0, "", [])


@pytest.mark.slow
def test_trials_that_share_a_card_must_fit_on_it(frozen, tmp_path, monkeypatch):
    """The probes get the fake GPU, of 8 GB, on which any trial takes 2."""
    setup = {"worker_process_setup_hook": "fake_cuda.for_good"}
    setup["env_vars"] = {"PYTHONPATH": str(REPOSITORY / "tests")}
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=1, runtime_env=setup))
    monkeypatch.setattr(devices, "gpu_problem", lambda: None)
    sweep = {"base": ["self-training", "laptop"], "seeds": [0, 1, 2], "concurrent": 3}
    with ray_session():
        with pytest.raises(InputError, match=r"3 trials on a GPU of 8.0 GB.*concurrent=2"):
            api.sweep(sweep, frozen, out=tmp_path / "out")
        assert not list(tmp_path.rglob("metrics.jsonl"))
        (node,) = api.doctor(["prn", "laptop"], frozen, minutes=0).nodes
    assert {check.status for check in node.checks} == {"ok"}, node.checks
    assert (node.device, node.trials_that_fit) == ("Fake GPU", 2)
