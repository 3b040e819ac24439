"""Generated datasets and random weights for the benchmarks, so that nothing is downloaded."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors.torch import save_file

from raysegda.config.benchmarks import BENCHMARKS, CITYSCAPES_CLASSES
from raysegda.config.loading import Settings, load_config
from raysegda.data.folder import Choices, read_folder
from raysegda.data.preparation import write_datasets
from raysegda.models.encoders import build_encoder
from raysegda.runs.automatic import DAFORMER
from raysegda.runs.resolve import resolve
from raysegda.train.learner import Learner


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name() -> str:
    cuda = torch.cuda.is_available()
    return torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} CPU threads"


def finish_queued_work() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_frames(folder: Path, count: int, size: tuple[int, int]) -> None:
    """Regions of 19 classes, some of them rare, under grain that compresses like a photograph."""
    width, height = size
    colours = np.random.default_rng(0).integers(40, 216, size=(19, 3))
    chances = 0.75 ** np.arange(19)

    def write(number: int) -> None:
        rng = np.random.default_rng([1, number])
        cells = rng.choice(19, (8, 16), p=chances / chances.sum()).astype(np.uint8)
        label = cv2.resize(cells, size, interpolation=cv2.INTER_NEAREST)
        shade = cv2.resize(rng.normal(0, 12, (height // 8, width // 8)), size)[..., None]
        image = colours[label] + shade + rng.integers(-1, 2, (height, width, 3))
        for kind, pixels in {"images": image.clip(0, 255), "labels": label}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            path = str(folder / kind / f"{number:05d}.png")
            cv2.imwrite(path, pixels.astype(np.uint8), [cv2.IMWRITE_PNG_COMPRESSION, 3])

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(write, range(count)))


def write_shards(raw: Path, out: Path) -> None:
    classes = out.parent / "classes.txt"
    classes.parent.mkdir(parents=True, exist_ok=True)
    classes.write_text("\n".join(CITYSCAPES_CLASSES))
    write_datasets(
        read_folder(raw, Choices(classes)), raw, out, lambda jobs: [j.run() for j in jobs]
    )


def keep_cache_in(root: Path) -> None:
    os.environ["RAYSEGDA_CACHE"] = str(root / "cache")


def write_inputs(root: Path, count: int = 4) -> None:
    """The same Cityscapes-sized frames under every name that a benchmark preset looks for."""
    write_frames(root / "raw", count, (2048, 1024))
    write_shards(root / "raw", root / "frames")
    for name in {name for b in BENCHMARKS.values() for name in (b.source, b.target, b.val)}:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(root / "frames")
    save_file(build_encoder(DAFORMER, False).network.state_dict(), root / "mit.safetensors")


def learner_for(presets: str, root: Path, overrides: Settings | None = None) -> Learner:
    on_mit = not presets.startswith(("dacs", "dtst"))
    settings = {"data.root": root, "model.pretrained": on_mit and root / "mit.safetensors"}
    if presets.startswith("dtst "):
        source = settings["model.init"] = root / "source.safetensors"
        learner_for("dtst-source gta-cityscapes", root).model().save(source, frozen_norm=True)
    experiment = resolve(load_config(presets.split(), settings | (overrides or {})))
    return Learner(experiment.config, experiment.classes, device())
