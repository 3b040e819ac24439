"""What a run is about to do, in the lines that are printed before its first step."""

import numpy as np

from raysegda.config.experiment import Experiment
from raysegda.config.parts import shut_out
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box
from raysegda.runs.imagery import band_lines

ROLES = {"source": "The source", "labelled": "The labelled target", "target": "The target"}
TRAINED = {
    "none": "frozen",
    "adapters": "trained through low-rank adapters",
    "late": "with its late blocks trained",
    "all": "trained",
}


def summary(experiment: Experiment) -> list[str]:
    config = experiment.config
    lines = _plan(config) if config.plan.minutes else []
    lines += band_lines(config)
    if keys := shut_out(config):
        lines.append(
            f"Left out, as they cannot act on a frozen encoder: {', '.join(keys)}. "
            "model.tune=late trains the encoder."
        )
    labelled = filter(None, [*config.data.sources.values(), config.data.labelled])
    if counts := [Dataset(d, classes=experiment.classes).manifest.class_pixels for d in labelled]:
        pixels = zip(experiment.classes, np.sum(np.array(counts), axis=0), strict=True)
        left_out = experiment.config.data.unscored
        if absent := [name for name, count in pixels if not count and name not in left_out]:
            where = "data.source" if config.data.source else "data.labelled"
            fate = "learned only from guesses" if config.model.init else "never learned"
            lines.append(f"Never in {where}, and so {fate}: {', '.join(absent)}.")
    if experiment.seen_val:
        lines.append(
            f"{experiment.seen_val:,} images of data.val are also in data.source, so its score "
            "will not be held out."
        )
    return lines


def _plan(config: Config) -> list[str]:
    model, data = config.model, config.data
    network = f"{model.encoder}, {TRAINED[model.tune]}, with the {model.head} head"
    if model.head == "detail":
        network += f": a token per {model.token_size} pixels, logits per {model.detail_stride}"
    lines = [f"Plan: {network}."]
    for role, box, count in (
        ("source", data.source_size, data.source_images),
        ("labelled", data.target_size, data.source_images),
        ("target", data.target_size, data.target_images),
    ):
        if location := getattr(data, role):
            several = isinstance(location, list)
            whole = not count or (not several and count >= len(Dataset(location)))
            images = "all images" if whole else f"{count:,} of its images"
            name = "Each source" if several else ROLES[role]
            lines.append(f"  {name}: {images}, at {_size(box) if box else 'their own size'}.")
    losses = ["cross-entropy", *["class weights"] * bool(config.loss.balance)]
    losses += ["Dice"] * bool(config.loss.dice)
    steps = f"{config.train.steps:,} steps of {data.batch} crops of {_size(data.crop)}"
    return [*lines, f"  {steps}, with {', '.join(losses)}."]


def _size(box: Box) -> str:
    return f"{box[0]}×{box[1]}"
