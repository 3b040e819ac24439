"""What the fault tests share: one small run and sweep, and what it means to end the same."""

import csv
import io
from contextlib import suppress

import psutil
from helpers import as_arguments, history

from raysegda.runs.directory import RunDirectory
from raysegda.storage.paths import locate

# With every kind of state: teacher, PRN, optimiser, DTU's buffer and TCR's store.
PRESETS = "prn"
STATEFUL = {
    "teacher.update": "dtu",
    "teacher.max_interval": 11,
    "tcr.keep": 0.5,
    "tcr.interval": 25,
    "optim.lr": 3e-3,
    "pseudo.threshold": 0.3,
    "train.steps": 60,
    "train.checkpoint_every": 10,
    "train.log_every": 5,
}
# One at a time, so that ASHA sees the settings in a fixed order.
SWEEP = """
base: [prn, laptop]
seeds: [0, 1]
space:
  optim.head_lr_factor: [3, 1e-6, 5]
asha: {reduction: 2, rungs: 1}
concurrent: 1
reuse: false
"""


def train_command(settings, out="run"):
    return ["train", PRESETS, "laptop", *as_arguments(settings), "--out", out]


def sweep_command(folder, settings, out="sweep"):
    (folder / "sweep.yaml").write_text(SWEEP)
    return ["sweep", "sweep.yaml", *as_arguments(settings | {"train.steps": 40}), "--out", out]


def once(condition, action):
    """For `command`'s `during`."""

    def during(process):
        if ready := condition():
            action(process)
        return ready

    return during


def kill_all(process):
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def workers_below(process):
    found = []
    for member in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [member] if "RayTrainWorker" in " ".join(member.cmdline()) else []
    return found


def assert_mirrored(run, client, status="FINISHED"):
    """MLflow has each of the run's points once, at its true step."""
    assert client.get_run(run.mlflow_run_id()).info.status == status
    for key in ("loss/source", "lr", "val/miou"):
        points = [(p.step, p.value) for p in client.get_metric_history(run.mlflow_run_id(), key)]
        assert sorted(points) == list(run.curve(key).items())


def assert_same_run(location, undisturbed, client):
    run = RunDirectory(locate(location))
    assert run.result().weights_sha256 == undisturbed.result().weights_sha256
    assert history(run) == history(undisturbed)
    assert_mirrored(run, client)


def sweep_outcome(location):
    """Its tables, weights and histories, without what names an MLflow run."""
    out = locate(location)
    rows = list(csv.DictReader(io.StringIO((out / "trials.csv").read_bytes().decode())))
    runs = [RunDirectory(out / "trials" / row["trial"]) for row in rows]
    return {
        "trials": [row | {"mlflow_run_id": None} for row in rows],
        "table": (out / "table.md").read_bytes(),
        "weights": [run.result() and run.result().weights_sha256 for run in runs],
        "histories": list(map(history, runs)),
    }, runs


def assert_same_sweep(location, undisturbed, client):
    outcome, runs = sweep_outcome(location)
    assert outcome == undisturbed
    for run in runs:
        assert_mirrored(run, client, "FINISHED" if run.result() else "KILLED")
    first = client.get_run(runs[0].mlflow_run_id())
    parent = first.data.tags["mlflow.parentRunId"]
    children = client.search_runs(
        [first.info.experiment_id], f"tags.mlflow.parentRunId = '{parent}'"
    )
    assert (len(children), client.get_run(parent).info.status) == (len(runs), "FINISHED")
