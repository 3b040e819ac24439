"""What a run is about to do, in the lines that are printed before its first step."""

from raysegda.config.experiment import Experiment
from raysegda.config.parts import shut_out
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box

TRAINED = {
    "none": "frozen",
    "adapters": "trained through low-rank adapters",
    "late": "with its late blocks trained",
    "all": "trained",
}


def summary(experiment: Experiment) -> list[str]:
    config = experiment.config
    lines = _plan(config) if config.plan.minutes else []
    if keys := shut_out(config):
        lines.append(
            f"Left out, as they cannot act on a frozen encoder: {', '.join(keys)}. "
            "model.tune=late trains the encoder."
        )
    if config.data.source:
        manifest = Dataset(config.data.source).manifest
        pixels = zip(manifest.classes, manifest.class_pixels or [], strict=True)
        left_out = experiment.config.data.unscored
        if absent := [name for name, count in pixels if not count and name not in left_out]:
            lines.append(f"Never in data.source, and so never learned: {', '.join(absent)}.")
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
        ("target", data.target_size, data.target_images),
    ):
        if getattr(data, role):
            images = f"{count:,} of its images" if count else "all images"
            lines.append(f"  The {role}: {images}, at {_size(box) if box else 'their own size'}.")
    losses = ["cross-entropy", *["class weights"] * bool(config.loss.balance)]
    losses += ["Dice"] * bool(config.loss.dice)
    steps = f"{config.train.steps:,} steps of {data.batch} crops of {_size(data.crop)}"
    return [*lines, f"  {steps}, with {', '.join(losses)}."]


def _size(box: Box) -> str:
    return f"{box[0]}×{box[1]}"
