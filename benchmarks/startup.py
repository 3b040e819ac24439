"""Seconds to a command's first step, between a sweep's trials, and from the last result to the end.

    python benchmarks/startup.py data.source=DIR data.target=DIR data.val=DIR [--processes]

Times the real commands, with `prn laptop`. Run it twice on an idle machine: the first run also
fills the caches. A frozen encoder's pass over the images counts as start-up; leave it out with
model.encoder=resnet18.a1_in1k.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

SHORT = ["train.steps=2", "train.log_every=1"]
SWEEP = "base: [prn, laptop]\nspace: {optim.lr: [1e-4, 2e-4, 3e-4, 4e-4]}\nreuse: false\n"
MEMORY_EVERY_SECONDS = 2


def measure(words: list[str], folder: Path, listed: bool) -> None:
    """Run one command in `folder`, and print its figures."""
    start, peak, weighed = time.time(), 0, 0.0
    seen: dict[int, tuple[float, float, str]] = {}
    driver = psutil.Popen(
        [sys.executable, "-m", "raysegda", *words, "--out", folder / "out"],
        env=os.environ | {"RAYSEGDA_HOME": str(folder.parent / "home")},
        stdout=subprocess.DEVNULL,
        stderr=(folder / "stderr").open("w"),
    )
    while driver.poll() is None:
        weigh, memory = time.time() > weighed + MEMORY_EVERY_SECONDS, 0
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error):
                if line := process.cmdline():
                    name = Path(next((w for w in line if w.endswith(".py")), line[0])).name
                    born = seen.get(process.pid, [time.time() - start])[0]
                    seen[process.pid] = born, sum(process.cpu_times()[:2]), name
                    # PSS counts shared pages once. Only Linux has it.
                    info = process.memory_full_info() if weigh else None
                    memory += getattr(info, "pss", getattr(info, "uss", 0))
        peak, weighed = max(peak, memory), time.time() if weigh else weighed
        time.sleep(0.25)
    end = time.time()
    if driver.returncode:
        sys.exit((folder / "stderr").read_text())

    # Each run's first step, and its result.
    runs = sorted(
        (
            json.loads(metrics.read_text().partition("\n")[0])["time"],
            metrics.with_name("result.json").stat().st_mtime,
        )
        for metrics in folder.rglob("metrics.jsonl")
    )
    print(f"  first step after {runs[0][0] - start:.1f} s; all {end - start:.1f} s")
    if gaps := [f"{b[0] - a[1]:.1f}" for a, b in pairwise(runs) if b[0] > a[1]]:
        print(f"  from a trial's result to the next one's first step: {', '.join(gaps)} s")
    print(f"  from the last result to the exit: {end - max(run[1] for run in runs):.1f} s")
    cpu = sum(seconds for _, seconds, _ in seen.values())
    print(f"  {len(seen)} processes, {cpu:.1f} CPU seconds, at most {peak / 1e9:.1f} GB")
    for born, seconds, name in sorted(seen.values()) if listed else []:
        print(f"    from {born:5.1f} s {seconds:5.1f} CPU s  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", metavar="KEY=VALUE")
    parser.add_argument("--processes", action="store_true", help="list each one's CPU seconds")
    parser.add_argument("--only", choices=["train", "sweep", "pairs"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raysegda-") as scratch:
        (file := Path(scratch, "sweep.yaml")).write_text(SWEEP)
        cases = {
            "train": ("One run", ["train", "prn", "laptop"]),
            "sweep": ("Four trials, one at a time", ["sweep", str(file), "sweep.concurrent=1"]),
            "pairs": ("Four trials, two at a time", ["sweep", str(file), "sweep.concurrent=2"]),
        }
        for name, (title, words) in cases.items():
            if options.only in (None, name):
                print(title, flush=True)
                (folder := Path(scratch, name)).mkdir()
                measure([*words, *SHORT, *options.settings], folder, options.processes)


if __name__ == "__main__":
    main()
