"""Writes 0.1.0.tar.xz. Run it with the Python of a checkout of that release: see README.md."""

import csv
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

import raysegda
from raysegda.data.scenes import CLASSES, write_scenes

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/example")
SETTINGS = (
    "data.source=shards/day data.val=shards/val data.crop=64 data.source_size=null "
    "data.target_size=null model.width=8 train.threads=1 "
    "train.precision=fp32"
)
# With every kind of state: teacher, PRN, optimiser, DTU's buffer and TCR's store.
STATEFUL = (
    f"{SETTINGS} data.target=shards/night model.encoder=small_encoder:Small teacher.update=dtu "
    "teacher.max_interval=11 tcr.keep=0.5 tcr.interval=25 pseudo.threshold=0.3 train.steps=60 "
    "train.checkpoint_every=10 train.log_every=10"
)
COMMANDS = {
    "finished": f"train source-only laptop {SETTINGS} data.val=shards/day "
    "model.encoder=test_efficientnet model.pretrained=false optim.lr=3e-3 train.steps=150 "
    "--out finished --register m",
    "halfway": f"train prn laptop {STATEFUL} optim.lr=1e-2 --out halfway",
    "sweep": f"sweep sweep.yaml {STATEFUL} data.val=shards/day --out sweep",
}
# Far apart, so that ASHA decides the same on any processor.
SWEEP = """base: [prn, laptop]
seeds: [0, 1]
space:
  optim.lr: [1e-2, 1e-9, 1.1e-2, 2e-9]
asha: {reduction: 2, rungs: 1}
search_seed: 5
concurrent: 1
"""


def run(command, killed_at=None):
    process = psutil.Popen([sys.executable, "-m", "raysegda", *command.split()])
    while killed_at and process.poll() is None and not Path(killed_at).exists():
        time.sleep(0.002)
    if not killed_at:
        assert process.wait() == 0
        return
    for member in [*reversed(process.children(recursive=True)), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def neutral(text):
    return re.sub(re.escape(str(Path(raysegda.__file__).parent.parent)), "/opt/example", text)


def anonymous(member):
    left_out = member.name.endswith(("ray.log", "__pycache__", ".lock"))
    return None if left_out else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


ROOT.mkdir()
os.chdir(ROOT)
os.environ["PYTHONPATH"] = str(HERE)
Path("classes.txt").write_text("\n".join(CLASSES))
Path("sweep.yaml").write_text(SWEEP)
for name, count in {"day": 4, "night": 3, "val": 2}.items():
    write_scenes(Path(name), count, night=name != "day", labelled=name != "night")
    run(f"prepare folder {name} shards/{name}" + " --classes classes.txt" * (name != "night"))
run(COMMANDS["finished"])
shutil.rmtree("finished/checkpoints")
run("predict finished day/images --out masks --overlays")
run(COMMANDS["halfway"], "halfway/checkpoints/step-000000030.safetensors")
run(COMMANDS["sweep"], "sweep/trials/002-seed0/checkpoints/step-000000040.safetensors")

# The release itself goes on from here, to say what later ones must reach.
kept = shutil.copytree(ROOT, ROOT.with_name("example-kept"))
run(COMMANDS["halfway"])
run(COMMANDS["sweep"])
evaluation = [sys.executable, "-m", "raysegda", "evaluate", "models:/m@champion", "shards/day"]
expected = {
    "commands": COMMANDS,
    "scores": json.loads(subprocess.check_output([*evaluation, "--json"])),
    "halfway": [
        json.loads(line) for line in Path("halfway/metrics.jsonl").read_text().splitlines()
    ],
    "trials": list(csv.DictReader(Path("sweep/trials.csv").read_text().splitlines())),
}
(kept / "expected.json").write_text(json.dumps(expected, indent=1))
# As text, so that the test can move the store's absolute paths.
database = kept / "runs/mlflow.db"
database.with_suffix(".sql").write_text("\n".join(sqlite3.connect(database).iterdump()))
database.unlink()
for file in kept.rglob("MLmodel"):
    file.write_text(neutral(file.read_text()))
# Only people look at these, and they would be most of the archive.
for pattern in ("predictions.png", "contact_sheet.png", "step-*.png"):
    for file in kept.rglob(pattern):
        Image.open(file).reduce(32).save(file)
with tarfile.open(HERE / "0.1.0.tar.xz", "w:xz") as archive:
    for path in sorted(kept.iterdir()):
        archive.add(path, path.name, filter=anonymous)
