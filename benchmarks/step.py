"""A training step beside a plain fp32 implementation of it, on the GPU if there is one.

    python benchmarks/step.py [--json] [--fp32] [--method NAME] [KEY=VALUE ...]

`prn` is compared with our own `daformer`. Each side runs in a process of its own, on the same
batches. Needs neither Ray nor MLflow.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import inputs
import torch

from raysegda.config.loading import Settings, parse_overrides
from raysegda.config.schema import Config
from raysegda.data.plan import Batch, SamplePlan
from raysegda.train.throughput import peak_bytes
from raysegda.train.transfer import overlapped

DTU_INTERVAL = 10  # one round of DTU's rescoring, and then the update
TCR_FRAMES_PER_STEP = 2975 / 4000  # Cityscapes, at the paper's I
METHODS: dict[str, tuple[str, Settings]] = {
    "daformer": ("daformer gta-cityscapes", {}),
    "prn": ("prn gta-cityscapes", {}),
    "mic": ("mic gta-cityscapes", {"data.crop": 256}),
    "hrda": ("daformer gta-cityscapes hrda", {"data.crop": 512}),
    "dtst": (
        "dtst gta-cityscapes",
        {"data.crop": [256, 128], "data.target_size": [384, 192], "data.batch": 2}
        | {"teacher.max_interval": DTU_INTERVAL},
    ),
}
Figures = dict[str, float]


def timed(work: Callable[[], object]) -> float:
    inputs.finish_queued_work()
    start = time.perf_counter()
    work()
    inputs.finish_queued_work()
    return time.perf_counter() - start


def step_counts(method: str) -> tuple[int, int]:
    """To warm up, and to time."""
    if method == "dtst":
        return 1, DTU_INTERVAL
    return (5, 20) if torch.cuda.is_available() else (1, 2)


def ours(method: str, root: Path, overrides: Settings) -> tuple[Figures, Config, list[Batch]]:
    presets, settings = METHODS[method]
    learner = inputs.learner_for(presets, root, settings | overrides)
    config, (warm, count) = learner.config, step_counts(method)
    plan = SamplePlan(config)
    batches = [plan.batch(step, [0]) for step in range(warm + count)]
    learner.begin_phase(0)

    def take(first: int, last: int) -> None:
        for step, batch in enumerate(overlapped(batches[first:last], learner.device), first):
            learner.step(config.warmup_steps + step, batch)

    take(0, warm)
    seconds = timed(lambda: take(warm, warm + count)) / count
    if method == "dtst":
        survey = timed(lambda: learner.begin_phase(config.tcr.interval))
        seconds += TCR_FRAMES_PER_STEP * survey / len(plan.target)
    return {"seconds": seconds, "peak_gb": peak_bytes(learner.device) / 1e9}, config, batches


def as_loaded(array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.permute(0, 3, 1, 2).contiguous() / 255 if tensor.ndim == 4 else tensor.long()


def plain(method: str, config: Config, batches: list[Batch]) -> Figures:
    from plain.daformer import DaformerStep
    from plain.dtst import DtstStep

    device, (warm, count) = inputs.device(), step_counts(method)
    take: Any = (
        DtstStep(device, config.data.crop, DTU_INTERVAL)
        if method == "dtst"
        else DaformerStep(device, hrda=method == "hrda", mic=method == "mic")
    )
    loaded = [{key: as_loaded(array) for key, array in batch.items()} for batch in batches]
    for step in range(warm):
        take(step, loaded[step])
    seconds = timed(lambda: [take(s, loaded[s]) for s in range(warm, warm + count)]) / count
    if method == "dtst":
        frames = loaded[0]["target"].split(1)
        survey = timed(lambda: [take.label_frame(frame) for frame in frames])
        seconds += TCR_FRAMES_PER_STEP * survey / len(frames)
    return {"seconds": seconds, "peak_gb": peak_bytes(device) / 1e9}


def compare(method: str, overrides: Settings, fp32: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        inputs.keep_cache_in(root)
        inputs.in_new_process(inputs.write_inputs, root)
        own, config, batches = inputs.in_new_process(ours, method, root, overrides)
        exact = overrides | {"train.precision": "fp32"}
        in_fp32 = inputs.in_new_process(ours, method, root, exact)[0] if fp32 else None
        if method == "prn":
            baseline = inputs.in_new_process(ours, "daformer", root, overrides)[0]
        else:
            # The baseline gets torch's defaults. Importing raysegda would turn huge pages on.
            os.environ["THP_MEM_ALLOC_ENABLE"] = "0"
            baseline = inputs.in_new_process(plain, method, config, batches)

    def ratios(figures: Figures) -> Figures:
        return {
            "speedup": baseline["seconds"] / figures["seconds"],
            "memory_ratio": figures["peak_gb"] / baseline["peak_gb"],
        }

    return {
        **ratios(own),
        **({"fp32": ratios(in_fp32) | in_fp32} if in_fp32 else {}),
        "ours": own,
        "baseline": baseline,
        "method": method,
        "crop": config.data.crop,
        "overrides": overrides,
        "device": inputs.device_name(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print it on one line")
    parser.add_argument("--fp32", action="store_true", help="also time our step in fp32")
    parser.add_argument("--method", choices=METHODS, default="daformer")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    figures = compare(options.method, parse_overrides(options.overrides), options.fp32)
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
