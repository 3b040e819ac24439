"""Whether a new version of a model takes the alias `champion` from the one that holds it."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from raysegda.config.experiment import Experiment
from raysegda.data.dataset import Dataset
from raysegda.data.metrics import main_dice, mean_score
from raysegda.errors import InputError
from raysegda.inference.held_out import seen_images
from raysegda.models.stored import StoredModel
from raysegda.models.trained import TrainedModel, read_model
from raysegda.runs.directory import Result
from raysegda.tracking.fetching import fetch_weights
from raysegda.tracking.store import Store
from raysegda.train.evaluation import evaluate

SCORES = {"miou": ("mIoU", mean_score), "dice": ("Dice", main_dice)}


@dataclass(frozen=True)
class Decision:
    wins: bool
    reason: str


def challenge(
    store: Store,
    holder: ModelVersion,
    new: ModelVersion,
    experiment: Experiment,
    result: Result,
    criterion: str,
) -> Decision:
    """`new` wins only with a higher score on the same images and the same classes."""
    rival = f"version {holder.version}"
    if experiment.seen_val:
        return Decision(False, "Its score is not held out: training saw images of data.val.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            uri = f"models:/{holder.name}/{holder.version}"
            file = fetch_weights(store, uri, Path(folder))
            champion = read_model(file)
            if champion.classes != experiment.classes:
                return Decision(False, f"Its classes, or their order, are not those of {rival}.")
            if result.miou is None:
                alike = set(champion.unscored) == set(experiment.config.data.unscored)
                return _without_labels(holder, new, alike)
            kind = criterion if criterion in SCORES else "miou"
            return _with_labels(holder, champion, file, experiment, result, kind)
    except InputError as error:
        return Decision(False, f"It could not be compared with {rival}: {error}")


def _with_labels(
    holder: ModelVersion,
    champion: StoredModel,
    file: Path,
    experiment: Experiment,
    result: Result,
    kind: str,
) -> Decision:
    data, fingerprint = experiment.config.data, experiment.fingerprints["data.val"]
    rival, unscored = f"version {holder.version}", set(data.unscored)
    assert data.val and result.miou is not None
    val = Dataset(data.val, fingerprint=fingerprint).in_class_order(champion.classes)
    title, score = SCORES[kind]
    alike = holder.tags.get("val") == fingerprint and set(champion.unscored) == unscored
    if alike and kind == "miou":
        own, theirs, where = result.miou, float(holder.tags["miou"]), "on the same data.val"
    else:
        logging.getLogger(__name__).warning("Scoring the champion, %s, on data.val.", rival)
        # Neither gains by leaving out a class that the other is scored on.
        unscored &= set(champion.unscored)
        ious = result.iou or {}, evaluate(TrainedModel.load(file), val).iou
        own, theirs = (score(iou, unscored) for iou in ious)
        where = "when both are scored on its data.val, with the same classes"
    reason = f"Its {title} is {own:.2f}, against {theirs:.2f} for {rival}, {where}."
    if own <= theirs and seen_images(champion.trained_on, val):
        reason += f" That favours {rival}, which was trained on some of those images."
    return Decision(own > theirs, reason)


def _without_labels(holder: ModelVersion, new: ModelVersion, same_classes: bool) -> Decision:
    rival = f"version {holder.version}"
    if "miou" in holder.tags:
        return Decision(False, f"It has no data.val, and {rival} was scored with labels.")
    basis = new.tags.get("label_free_by")
    if not (basis and same_classes and basis == holder.tags.get("label_free_by")):
        return Decision(
            False,
            f"It has no data.val, and shares no label-free score with {rival}: that takes the "
            "same criterion, training data and data.unscored.",
        )
    own, theirs = (float(version.tags["label_free"]) for version in (new, holder))
    return Decision(
        own > theirs, f"Its label-free score is {own:.2f}, against {theirs:.2f} for {rival}."
    )
