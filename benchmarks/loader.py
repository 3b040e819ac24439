"""Crops per core-second through Ray Data, beside decoding the original PNGs.

    python benchmarks/loader.py [--frames N] [--steps N]

Every process of the embedded Ray cluster counts. The first read of a frame, which fills the
cache, is timed apart.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import cv2
import inputs
import psutil

from raysegda.config.loading import load_config
from raysegda.data.plan import SamplePlan
from raysegda.runs.resolve import resolve
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.output import output_to
from raysegda.runtime.stream import stream

NATIVE = {"gta": (1914, 1052), "cityscapes": (2048, 1024)}
RESIZED = {"gta": (1280, 704), "cityscapes": (1024, 512)}
WARM_UP_STEPS = 20


def core_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def plain_seconds(root: Path) -> float:
    """Per crop. The reference also decodes target labels, and again for each rare-class retry."""
    start, count = time.process_time(), 0
    for name, size in RESIZED.items():
        for path in (root / name / "images").iterdir():
            cv2.resize(cv2.imread(str(path)), size)[:512, :512].copy()
            if name == "gta":
                label = cv2.imread(str(root / name / "labels" / path.name), cv2.IMREAD_UNCHANGED)
                cv2.resize(label, size, interpolation=cv2.INTER_NEAREST)[:512, :512].copy()
            count += 1
    return (time.process_time() - start) / count


def measure(root: Path, steps: int) -> dict[str, float]:
    data = {"data.source": root / "shards/gta", "data.target": root / "shards/cityscapes"}
    data |= {"data.root": root / "shards", "data.val": root / "shards/cityscapes"}
    config = resolve(load_config(["daformer", "gta-cityscapes"], data)).config
    plan, start = SamplePlan(config), time.process_time()
    for row in range(len(plan.source)):
        plan.source.image(row), plan.source.label(row), plan.target.image(row)
    first = (time.process_time() - start) / (2 * len(plan.source))
    with output_to(root / "ray.log"), ray_session():
        for count in (WARM_UP_STEPS, steps):
            start = core_seconds()
            crops = sum(2 * len(b["source"]) for b in stream(plan, range(count), [0], 1))
        ours = (core_seconds() - start) / crops
    plain = plain_seconds(root)
    return {
        "speedup": plain / ours,
        "ours_ms": 1e3 * ours,
        "plain_ms": 1e3 * plain,
        "first_read_ms": 1e3 * first,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        inputs.keep_cache_in(root)
        for name, size in NATIVE.items():
            inputs.write_frames(root / name, options.frames, size)
            inputs.write_shards(root / name, root / "shards" / name)
        print(json.dumps(measure(root, options.steps)))


if __name__ == "__main__":
    main()
