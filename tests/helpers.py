import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

from raysegda.config.loading import load_config
from raysegda.data.plan import SamplePlan
from raysegda.runs.directory import RunDirectory
from raysegda.runs.resolve import resolve
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop, read_in_process

CPU = torch.device("cpu")
REPOSITORY = Path(__file__).parent.parent
# Sample files of the benchmark datasets, which may not be redistributed.
FORMATS = REPOSITORY.parent / "shared/data/formats"
needs_genuine_files = pytest.mark.skipif(not FORMATS.exists(), reason="no sample files here")


# Every part that can act at once.
EVERYTHING = (
    "prn mic hrda",
    {
        "teacher.update": "dtu",
        "teacher.max_interval": 11,
        "tcr.keep": 0.5,
        "tcr.interval": 4,
        "dsu.probability": 0.5,
        "pseudo.negative_weight": 0.5,
        "strong_view.enabled": True,
    },
)


def experiment(presets, settings):
    return resolve(load_config([*presets.split(), "laptop"], settings))


def learner_and_plan(presets, settings):
    resolved = experiment(presets, settings)
    return Learner(resolved.config, resolved.classes, CPU), SamplePlan(resolved.config)


def claimed(path, presets, settings):
    run = RunDirectory(path)
    run.claim(experiment(presets, settings))
    return run


def train_here(path, presets, settings):
    """The whole loop in this process, without Ray."""
    run = claimed(path, presets, settings)
    Loop(run, CPU).train()
    return run


def failing_at(step):
    """A stream that breaks off before `step`."""

    def stream(plan, steps, *rest):
        for number, batch in zip(steps, read_in_process(plan, steps, *rest), strict=True):
            if number == step:
                raise KeyboardInterrupt
            yield batch

    return stream


def take_steps(learner, plan, steps):
    """Each step's losses and diagnostics."""
    learner.begin_phase(0)
    return [learner.step(step, plan.batch(step, [0])) for step in range(steps)]


def history(run):
    """What the run logged, timings aside."""
    return [
        (record.step, {k: v for k, v in record.metrics.items() if not k.startswith("speed/")})
        for record in run.records()
    ]


def as_arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str
    listening: set[str]  # every address that it or a descendant listened on
    outside: str  # its blocked attempts to reach past loopback
    survivors: list[psutil.Process]


def command(arguments, folder, during=None, timeout=420, variables=None):
    """Run the CLI in `folder`, watching its sockets. `during` is polled until it returns true."""
    log = folder / "outside.log"
    log.write_text("")
    environment = os.environ | {
        "PYTHONPATH": str(REPOSITORY / "tests/guard"),
        "OUTSIDE_LOG": str(log),
        "RAYSEGDA_HOME": str(folder / "home"),
        **(variables or {}),
    }
    listening, family, looked = set(), set(), 0
    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
        process = psutil.Popen(
            [sys.executable, "-m", "raysegda", *map(str, arguments)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            process_group=0,
            stdout=out,
            stderr=err,
        )
        deadline = time.monotonic() + timeout
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.kill()
                raise TimeoutError((folder / "stderr").read_text())
            family |= {process, *process.children(recursive=True)}
            pids = {member.pid for member in family}
            if time.monotonic() > looked + 1:
                sockets, looked = psutil.net_connections(), time.monotonic()
                listening |= {s.laddr.ip for s in sockets if s.pid in pids and s.status == "LISTEN"}
            try:
                during = None if during and during(process) else during
            except BaseException:
                process.kill()
                raise
            time.sleep(0.1 if during else 0.5)
    _, alive = psutil.wait_procs(family - {process}, timeout=10)
    survivors = [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]
    texts = [(folder / name).read_text() for name in ("stdout", "stderr")]
    return Finished(process.returncode, *texts, listening, log.read_text(), survivors)
