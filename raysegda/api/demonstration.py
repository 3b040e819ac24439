"""The demo, which needs no download."""

from __future__ import annotations

from pathlib import Path

from raysegda.api.arguments import PathLike, local
from raysegda.api.datasets import prepare
from raysegda.api.sweeps import SweepOutcome, sweep

DEMO_SPLITS = {"day": 128, "night_train": 128, "night_val": 32}


def demo(out: PathLike = "runs/demo") -> SweepOutcome:
    """Generate day and night scenes, sweep PRN on them, and register the best model as `demo`."""
    from raysegda.data.scenes import CLASSES, scene_files
    from raysegda.storage.outputs import Outputs

    scenes, shards = local(out) / "scenes", local(out) / "shards"
    files = {"classes.txt": ("\n".join(CLASSES) + "\n").encode()}
    for split, count in DEMO_SPLITS.items():
        own = scene_files(split, count, split != "day", labelled=split != "night_train")
        files |= {f"{split}/{name}": content for name, content in own}
    # A file that already holds these very bytes loses nothing.
    outputs = Outputs(scenes, from_release=lambda name: (scenes / name).read_bytes() == files[name])
    outputs.check(files)
    for name, content in files.items():
        outputs.write(name, content, durable=False)
    for split in DEMO_SPLITS:
        unlabelled = split == "night_train"
        classes = None if unlabelled else scenes / "classes.txt"
        prepare("folder", scenes / split, shards / split, classes, unlabelled=unlabelled)
    keys = ("data.source", "data.target", "data.val")
    data = {key: shards / split for key, split in zip(keys, DEMO_SPLITS, strict=True)}
    return sweep(Path(__file__).parents[1] / "demo.yaml", data, out=out, register="demo")
