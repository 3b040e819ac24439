"""Faults on one machine. Each disturbed run or sweep must end like an undisturbed one."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import (
    assert_same_run,
    assert_same_sweep,
    kill_all,
    once,
    sweep_command,
    train_command,
    workers_below,
)
from helpers import CPU, REPOSITORY, as_arguments, claimed, command, failing_at, history
from mlflow import MlflowClient

from raysegda import api
from raysegda.data.plan import SamplePlan
from raysegda.errors import InputError
from raysegda.runs.directory import RunDirectory
from raysegda.train.loop import Loop


def client_in(folder):
    return MlflowClient(f"sqlite:///{folder}/home/mlflow.db")


@pytest.mark.parametrize("damage", ["truncated", "one byte"])
def test_damaged_newest_checkpoint_is_passed_over(
    damage, stateful, whole_run, tmp_path, monkeypatch
):
    run = claimed(tmp_path, "prn", stateful)
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(43)).train()
    content = run.checkpoint_at(40).read_bytes()
    flipped = content[:-999] + bytes([content[-999] ^ 1]) + content[-998:]
    run.checkpoint_at(40).write_bytes(content[:9999] if damage == "truncated" else flipped)
    read, batch = [], SamplePlan.batch
    monkeypatch.setattr(SamplePlan, "batch", lambda *given: read.append(given[1]) or batch(*given))
    Loop(run, CPU).train()
    assert (run.result(), history(run)) == (whole_run.result(), history(whole_run))
    assert read == list(range(30, 60))


@pytest.mark.ray
def test_worker_killed_while_writing_a_checkpoint(stateful, whole_run, tmp_path):
    """The command goes on by itself. Meanwhile, a second one is kept out of its directory."""
    run, seen = RunDirectory(tmp_path / "run"), []

    def look(process):
        with pytest.raises(InputError, match="in use by another"):
            api.train(["prn", "laptop"], stateful, out=run.path)

    variables = {"KILL_WHILE_WRITING": "step-000000030", "KILLED_LOG": str(tmp_path / "killed")}
    during = once(run.saved_step, lambda process: seen.append(look(process)))
    done = command(train_command(stateful), tmp_path, during, variables=variables)
    assert (done.code, done.survivors, len(seen)) == (0, [], 1), done.stderr
    assert (tmp_path / "killed").exists()
    assert_same_run(run.path, whole_run, client_in(tmp_path))
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000000060.safetensors"]


@pytest.mark.slow
def test_one_of_two_workers_killed(stateful, tmp_path):
    settings = stateful | {"train.workers": 2}
    assert command(train_command(settings, "whole"), tmp_path).code == 0
    run = RunDirectory(tmp_path / "run")
    during = once(lambda: run.saved_step() >= 20, lambda process: workers_below(process)[1].kill())
    done = command(train_command(settings), tmp_path, during)
    assert (done.code, done.survivors) == (0, []), done.stderr
    assert "run lost its workers" in done.stderr
    assert_same_run(run.path, RunDirectory(tmp_path / "whole"), client_in(tmp_path))


@pytest.mark.slow
def test_sweep_through_ctrl_c_sigterm_and_sigkill_of_everything(stateful, whole_sweep, tmp_path):
    arguments = sweep_command(tmp_path, stateful)
    blows = {
        "000-seed1": (lambda process: os.killpg(process.pid, signal.SIGINT), 130),
        "001-seed0": (lambda process: process.terminate(), 130),
        "002-seed1": (kill_all, -signal.SIGKILL),
    }
    for trial, (blow, code) in blows.items():
        run = RunDirectory(tmp_path / "sweep/trials" / trial)
        broken = command(arguments, tmp_path, once(run.saved_step, blow))
        assert (broken.code, broken.survivors) == (code, []), broken.stderr
        statuses = {run.info.status for run in client_in(tmp_path).search_runs(["1"])}
        assert code != 130 or statuses <= {"FINISHED", "KILLED"}
    assert command(arguments, tmp_path).code == 0
    assert_same_sweep(tmp_path / "sweep", whole_sweep, client_in(tmp_path))


@pytest.mark.slow
def test_full_disk_then_freed(stateful, whole_run, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", disk]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        run = RunDirectory(disk / "run")

        def fill(process):
            with (disk / "ballast").open("wb", buffering=0) as file, pytest.raises(OSError):
                while True:
                    file.write(bytes(2**16))

        arguments = train_command(stateful, run.path)
        full = command(arguments, tmp_path, once(run.saved_step, fill))
        assert (full.code, full.survivors) == (1, []), full.stderr
        assert "space" in full.stderr and "Traceback" not in full.stderr
        (disk / "ballast").unlink()
        assert command(arguments, tmp_path).code == 0
        assert_same_run(run.path, whole_run, client_in(tmp_path))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_four_commands_start_at_once_on_a_new_store(stateful, whole_run, tmp_path):
    def start(number):
        (folder := tmp_path / str(number)).mkdir()
        return command(
            train_command(stateful), folder, variables={"RAYSEGDA_HOME": str(tmp_path / "home")}
        )

    with ThreadPoolExecutor(4) as pool:
        for number, done in enumerate(pool.map(start, range(4))):
            assert done.code == 0, done.stderr
            assert_same_run(tmp_path / f"{number}/run", whole_run, client_in(tmp_path))


@pytest.mark.slow
def test_running_out_of_memory_names_the_settings_and_is_not_retried(tiny, tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import torch\nfrom raysegda.parts.base import Part\n"
        "class Greedy(Part):\n    def prepare(self, group):\n"
        f"        open({str(tmp_path / 'tries')!r}, 'a').write('x')\n        torch.empty(2**50)\n"
    )
    arguments = [*train_command(tiny), "parts=[{class: 'greedy:Greedy'}]"]
    paths = os.pathsep.join([str(tmp_path), str(REPOSITORY / "tests/guard")])
    done = command(arguments, tmp_path, variables={"PYTHONPATH": paths})
    assert (done.code, (tmp_path / "tries").read_text()) == (1, "x")
    assert "ran out of memory" in done.stderr and "train.recompute" in done.stderr


@pytest.mark.slow
def test_sweep_of_200_trials_stays_level(tiny, tmp_path):
    text = "base: [source-only, laptop]\nspace: {optim.lr: {low: 1e-4, high: 1e-2}}\nsamples: 200"
    (tmp_path / "sweep.yaml").write_text(f"{text}\nkeep_models: 3")
    levels = {}

    def measure(process):
        finished = len(list(tmp_path.glob("out/trials/*/result.json")))
        for mark in (50, 190):
            if finished >= mark and mark not in levels:
                weights = sum(p.stat().st_size for p in tmp_path.glob("out/**/*.safetensors"))
                family = process.children(recursive=True)
                workers = sum(worker.memory_info().rss for worker in workers_below(process))
                levels[mark] = (
                    process.memory_info().rss / 1e6,
                    len(family),
                    weights / 1e6,
                    workers / 1e6,
                )
        return len(levels) == 2

    arguments = ["sweep", "sweep.yaml", *as_arguments(tiny | {"train.steps": 2}), "--out", "out"]
    done = command(arguments, tmp_path, measure, timeout=1500)
    assert (done.code, done.survivors) == (0, []), done.stderr
    print("(driver MB, processes, MB of weights, workers' MB) by finished trials:", levels)
    early, late = levels.values()
    assert all(
        after <= before + slack
        for before, after, slack in zip(early, late, (100, 3, 20, 300), strict=True)
    )
