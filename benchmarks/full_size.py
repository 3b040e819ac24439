"""One real step of each full-size preset, with its peak memory.

    python benchmarks/full_size.py ["prn gta-cityscapes hrda" ...]

Weights are random and frames are generated at Cityscapes' size, so nothing is downloaded. Each
preset runs in a process of its own. Needs neither Ray nor MLflow.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from raysegda import api
from raysegda.config.benchmarks import BENCHMARKS, CITYSCAPES_CLASSES
from raysegda.config.loading import Settings, load_config
from raysegda.data.plan import SamplePlan
from raysegda.engine.automatic import DAFORMER
from raysegda.engine.learner import Learner
from raysegda.engine.resolve import resolve
from raysegda.models.encoders import build_encoder

# Every method, size and benchmark appears at least once.
PRESETS = [
    "source-only gta-cityscapes",
    "dacs gta-cdriving",
    "daformer synthia-cityscapes",
    "mic cityscapes-acdc",
    "prn cityscapes-darkzurich",
    "dtst-source gta-cityscapes",
    "dtst gta-cityscapes",
    "daformer gta-cityscapes hrda",
    "mic gta-cityscapes hrda",
    "prn gta-cityscapes hrda",
]


def write_inputs(root: Path) -> None:
    rng = np.random.default_rng(0)
    label = rng.integers(19, size=(8, 16), dtype=np.uint8).repeat(128, 0).repeat(128, 1)
    image = rng.integers(256, size=(19, 3), dtype=np.uint8)[label]
    for kind, pixels in {"images": image, "labels": label}.items():
        (root / "raw" / kind).mkdir(parents=True)
        Image.fromarray(pixels).save(root / "raw" / kind / "frame.png")
    (root / "classes.txt").write_text("\n".join(CITYSCAPES_CLASSES))
    for name in {name for b in BENCHMARKS.values() for name in (b.source, b.target, b.val)}:
        api.prepare("folder", root / "raw", root / name, root / "classes.txt")
    save_file(build_encoder(DAFORMER, False).network.state_dict(), root / "mit.safetensors")


def learner_for(presets: str, settings: Settings) -> Learner:
    experiment = resolve(load_config(presets.split(), settings))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Learner(experiment.config, experiment.classes, device)


def take_step(presets: str, root: Path) -> str:
    on_mit = not presets.startswith(("dacs", "dtst"))
    settings = {"data.root": root, "model.pretrained": on_mit and root / "mit.safetensors"}
    if presets.startswith("dtst "):
        source = root / "source.safetensors"
        learner_for("dtst-source gta-cityscapes", settings).model().save(source, frozen_norm=True)
        settings["model.init"] = source
    learner = learner_for(presets, settings)
    config = learner.config
    learner.begin_phase(0)
    batch = SamplePlan(config).batch(0, [0])
    start = time.perf_counter()
    # After warm-up, when every part acts.
    values = learner.step(config.warmup_steps, batch)
    if not all(value.isfinite().all() for value in values.values()):
        raise ArithmeticError(f"{presets}: {values}")
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if learner.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    crops = f"{config.data.batch} of {config.data.crop[0]}×{config.data.crop[1]}"
    return f"| `{presets}` | {config.model.encoder} | {crops} | {peak / 1e9:.1f} | {seconds:.0f} |"


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_inputs, Path(folder)).result()
        print("| Presets | Encoder | Crops | Peak GB | Seconds |\n|---|---|---|---|---|")
        for presets in sys.argv[1:] or PRESETS:
            print(pool.submit(take_step, presets, Path(folder)).result(), flush=True)


if __name__ == "__main__":
    main()
