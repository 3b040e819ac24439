"""The demo, which needs no download."""

from __future__ import annotations

from pathlib import Path

from raysegda.api.arguments import PathLike, local
from raysegda.api.datasets import prepare
from raysegda.api.sweeps import SweepOutcome, sweep

DEMO_SPLITS = {"day": 128, "night_train": 128, "night_val": 32}


def demo(out: PathLike = "runs/demo") -> SweepOutcome:
    """Generate day and night scenes, sweep PRN on them, and register the best model as `demo`."""
    from raysegda.data.scenes import CLASSES, write_scenes
    from raysegda.storage.files import write_text

    scenes, shards = local(out) / "scenes", local(out) / "shards"
    write_text(scenes / "classes.txt", "\n".join(CLASSES) + "\n")
    for split, count in DEMO_SPLITS.items():
        write_scenes(scenes / split, count, split != "day", labelled=split != "night_train")
        prepare("folder", scenes / split, shards / split, scenes / "classes.txt")
    keys = ("data.source", "data.target", "data.val")
    data = {key: shards / split for key, split in zip(keys, DEMO_SPLITS, strict=True)}
    return sweep(Path(__file__).parents[1] / "demo.yaml", data, out=out, register="demo")
