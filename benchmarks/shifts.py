"""The table of `raysegda adapt` in docs/results.md: default settings, on pairs of folders.

    python benchmarks/shifts.py OUT --shift NAME SOURCE TARGET VAL CLASSES [--shift ...]

Each run is the whole command in fp32, with an empty cache, and never sees VAL. Both of its models
are scored on VAL afterwards: by mIoU, or by the foreground's Dice if there are two classes.
Finished runs are kept.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from raysegda import api
from raysegda.models.tokenised import TokenCache
from raysegda.train.evaluation import evaluate

POLL_SECONDS = 2


def measured(arguments: list[str], variables: dict[str, str]) -> dict[str, float]:
    """The seconds of a command, and the peak memory and CPU seconds of all its processes."""
    start, peak, cpu = time.monotonic(), 0, {}
    process = psutil.Popen(arguments, env=os.environ | variables, stdout=sys.stderr)
    while True:
        with suppress(psutil.TimeoutExpired):
            if process.wait(POLL_SECONDS):
                sys.exit(f"{arguments} failed.")
            seconds = time.monotonic() - start
            return {"seconds": seconds, "cpu": sum(cpu.values()), "gb": peak / 1e9}
        memory = 0
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory += member.memory_full_info().pss
                cpu[member.pid] = sum(member.cpu_times()[:2])
        peak = max(peak, memory)


def run(shift: list[str], seed: int, options: argparse.Namespace) -> dict:
    name, source, target, val, classes = shift
    out = options.out / f"{name}-{options.minutes:g}-{seed}"
    cache, record = options.out / "cache" / name, out.with_name(f"{out.name}.json")
    if record.exists():
        return json.loads(record.read_text())
    shutil.rmtree(out, ignore_errors=True)
    cold = not (options.warm and cache.exists())
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    command = [sys.executable, "-m", "raysegda", "adapt", source, target, "--classes", classes]
    command += [f"seed={seed}", "train.precision=fp32", "--out", str(out)]
    variables = {"RAYSEGDA_CACHE": str(cache), "RAYSEGDA_HOME": str(options.out / "home")}
    found = measured([*command, "--minutes", str(options.minutes)], variables) | {"cold": cold}
    result = json.loads((out / "result.json").read_text())
    found["chosen"] = result["chosen"]
    labelled = api.prepare("folder", val, options.out / "val" / name, classes)[""]
    for model in ("baseline", "adapted"):
        trained = api.load_model(out / "trials" / result["comparison"][model])
        if trained.architecture.tune == "none":  # The same masks, for one pass of the encoder.
            trained.tokens_of = TokenCache(trained.network, torch.float32)
        scores = evaluate(trained, labelled)
        found[model] = scores.main_dice if scores.foreground else scores.miou
    record.write_text(json.dumps(found))
    return found


def spread(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{deviation}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shift", nargs=5, action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--warm", action="store_true", help="Time only each shift's first seed.")
    options = parser.parse_args()
    print("| Shift | Baseline | Adapted | Chosen | Adapted is chosen | Least gain | Seconds | GB |")
    print("|---" * 8 + "|")
    for shift in options.shift:
        runs = [run(shift, seed, options) for seed in options.seeds]
        cold = [one for one in runs if one["cold"]] or runs
        cells = [spread([one[model] for one in runs]) for model in ("baseline", "adapted")]
        cells += [
            spread([one[one["chosen"]] for one in runs]),
            f"{sum(one['chosen'] == 'adapted' for one in runs)} of {len(runs)}",
            f"{min(one[one['chosen']] - one['baseline'] for one in runs):+.1f}",
            f"{max(one['seconds'] for one in cold):.0f}",
            f"{max(one['gb'] for one in runs):.1f}",
        ]
        print(f"| {shift[0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
