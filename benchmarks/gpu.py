"""All GPU tests and timings, in ten minutes at most.

    python benchmarks/gpu.py [--minutes N] [KEY=VALUE ...]

Prints one JSON record. Runs from a checkout, and needs neither Ray, MLflow nor a network.
Settings go to each timing, and so make it another benchmark.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
SPEEDUP_GOAL, HOURLY_GOAL = 8, 40_000
GOAL_METHODS, COMPILE = ("daformer", "prn"), "train.compile=true"
TESTS = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-n", "4", "tests/test_gpu.py"]


def step(method: str, *settings: str) -> list[str]:
    return ["benchmarks/step.py", "--json", "--method", method, *settings]


def stages(settings: list[str]) -> list[tuple[float, dict[str, list[str]]]]:
    """The share of the time by which each must end, and its jobs, which run at once.

    A timing has the GPU to itself. Compiling is slow, so it fills its cache beside the tests.
    """
    compiled = {f"{name}, compiled": step(name, COMPILE, *settings) for name in GOAL_METHODS}
    return [
        (0.4, {"tests": TESTS, "compiling": compiled["prn, compiled"]}),
        *((1.0, {name: step(name, *settings)}) for name in GOAL_METHODS),
        *((1.0, {name: job}) for name, job in compiled.items()),
        (1.0, {"inference": ["benchmarks/inference.py"]}),
        *((1.0, {name: step(name, *settings)}) for name in ("dtst", "mic", "hrda")),
    ]


def run_stage(jobs: dict[str, list[str]], deadline: float, folder: Path) -> dict[str, Any]:
    results: dict[str, Any] = {name: {"status": "out of time"} for name in jobs}
    if time.monotonic() >= deadline:
        return results
    path = os.pathsep.join(filter(None, [str(ROOT), str(folder), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path}, "process_group": 0}
    running = {}
    try:
        for name, job in jobs.items():
            print(f"Running: {name}", file=sys.stderr)
            with (folder / name).open("w") as out:
                running[name] = subprocess.Popen([sys.executable, *job], stdout=out, **options)
        while time.monotonic() < deadline and any(p.poll() is None for p in running.values()):
            time.sleep(0.2)
    finally:
        for name, process in running.items():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            else:
                results[name]["status"] = "failed" if process.returncode else "done"
            text = (folder / name).read_text().strip()
            results[name] |= json.loads(text) if text[:1] + text[-1:] == "{}" else {"output": text}
    return results


def goals(results: dict[str, Any]) -> dict[str, Any]:
    """With or without the compiler, whichever is better. The hour counts the steps alone."""

    def of(method: str) -> list[dict[str, Any]]:
        return [r for name, r in results.items() if name.startswith(method) and "ours" in r]

    speedup = max((r["speedup"] for r in of("daformer")), default=None)
    hourly = max((round(3600 / r["ours"]["seconds"]) for r in of("prn")), default=None)
    return {
        "speedup": {"measured": speedup, "goal_on_h100": SPEEDUP_GOAL},
        "prn_steps_an_hour": {"measured": hourly, "goal_on_h100": HOURLY_GOAL},
    }


def describe_checkout(folder: Path) -> None:
    """Runs record their release, which only an installed package knows."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (described := folder / f"raysegda-{version}.dist-info").mkdir()
    (described / "METADATA").write_text(f"Name: raysegda\nVersion: {version}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="what is left then is dropped")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options, start, results = parser.parse_args(), time.monotonic(), {}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if gpu is None:
        print("There is no GPU: the tests skip, and the timings are the CPU's.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        describe_checkout(Path(folder))
        for share, jobs in stages(options.settings):
            results |= run_stage(jobs, start + 60 * options.minutes * share, Path(folder))
    results["compiling"] = {"status": results["compiling"]["status"]}  # It shared the GPU.
    about = {"gpu": gpu, "torch": torch.__version__, "seconds": round(time.monotonic() - start)}
    print(json.dumps(about | goals(results) | {"results": results}, indent=2))
    failed = any(result["status"] == "failed" for result in results.values())
    sys.exit(failed or results["tests"]["status"] != "done")


if __name__ == "__main__":
    main()
