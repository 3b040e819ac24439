"""One real step of each full-size preset, with its peak memory.

    python benchmarks/full_size.py ["prn gta-cityscapes hrda" ...]

Each preset runs in a process of its own. Needs neither Ray nor MLflow.
"""

import sys
import tempfile
import time
from pathlib import Path

from inputs import in_new_process, keep_cache_in, learner_for, write_inputs

from raysegda.data.plan import SamplePlan
from raysegda.train.throughput import peak_bytes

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


def take_step(presets: str, root: Path) -> str:
    learner = learner_for(presets, root)
    config = learner.config
    learner.begin_phase(0)
    batch = SamplePlan(config).batch(0, [0])
    start = time.perf_counter()
    # After warm-up, when every part acts.
    values = learner.step(config.warmup_steps, batch)
    if not all(value.isfinite().all() for value in values.values()):
        raise ArithmeticError(f"{presets}: {values}")
    seconds, peak = time.perf_counter() - start, peak_bytes(learner.device)
    crops = f"{config.data.batch} of {config.data.crop[0]}×{config.data.crop[1]}"
    return f"| `{presets}` | {config.model.encoder} | {crops} | {peak / 1e9:.1f} | {seconds:.0f} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        keep_cache_in(root)
        in_new_process(write_inputs, root, 1)
        print("| Presets | Encoder | Crops | Peak GB | Seconds |\n|---|---|---|---|---|")
        for presets in sys.argv[1:] or PRESETS:
            print(in_new_process(take_step, presets, root), flush=True)


if __name__ == "__main__":
    main()
