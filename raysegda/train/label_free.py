"""Scoring a model on target images without their labels. docs/sweeps.md explains each score."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysegda.config.criteria import metric_of
from raysegda.data.frames import Frames
from raysegda.data.images import fit_image
from raysegda.data.labelled import LabelledFrames
from raysegda.data.metrics import class_iou, confusion_matrix
from raysegda.data.plan import SamplePlan
from raysegda.data.seeding import generator
from raysegda.data.tallies import tally
from raysegda.data.training_frames import TrainingFrames
from raysegda.models import distributed
from raysegda.models.trained import TrainedModel
from raysegda.models.upsampling import upsampled_argmax
from raysegda.parts.base import evaluating
from raysegda.parts.dtu import SND_PIXELS, neighbourhood_density
from raysegda.runs.caveats import PREDICTED_SHARE

SECOND_VIEW_SCALE = 0.75
USED_SHARE = 1e-4  # of the pixels, from which a class counts as predicted
MIN_INFORMATION = 0.1  # of the mean prediction's entropy


@dataclass(frozen=True)
class Reading:
    """Of one target image."""

    mean: np.ndarray  # the probability of each class
    entropy: float
    density: float
    agreement: np.ndarray  # the confusion between two views' labels


def label_free_metrics(model: TrainedModel, plan: SamplePlan) -> tuple[dict[str, float], list[Any]]:
    """The same images and draws for every run, so that runs compare. Workers share them out.

    Also returns, for each target image, the tally of its two views' agreement.
    """
    if plan.target is None:
        return {}, []
    with evaluating(model.network):
        rows = _my_rows(plan.target)
        readings = distributed.gather([_read(model, plan.target, row) for row in rows])
        source = None
        if plan.source:
            matrices = [_on_source(model, plan.source, row) for row in _my_rows(plan.source)]
            source = np.sum(distributed.gather(matrices), axis=0)
    scores = {metric_of(name): score for name, score in scores_of(readings, source).items()}
    pixels = np.sum([reading.agreement for reading in readings], axis=(0, 2))
    shares = zip(model.classes, (pixels / pixels.sum()).tolist(), strict=True)
    scores |= {PREDICTED_SHARE + name: share for name, share in shares}
    return scores, [tally(reading.agreement) for reading in readings]


def scores_of(readings: list[Reading], source: np.ndarray | None) -> dict[str, float]:
    """Each from 0 to 100. A collapsed model gets 0, and a lost class lowers every score."""
    agreement = np.sum([reading.agreement for reading in readings], axis=0)
    used = agreement.sum(1) > USED_SHARE * agreement.sum()
    variety = float(_entropy(torch.from_numpy(np.mean([r.mean for r in readings], axis=0))))
    information = variety - float(np.mean([reading.entropy for reading in readings]))
    scores = {
        "consistency": (class_iou(agreement, 0) * used).mean(),
        "information": used.mean() * information / math.log(len(used)),
        "snd": used.mean() * np.mean([r.density for r in readings]) / math.log(SND_PIXELS),
    }
    combined = [scores["consistency"]]
    if source is not None:
        combined.append(class_iou(source, 0)[source.sum(1) > 0].mean() if source.any() else 0.0)
        scores["source"] = used.mean() * combined[-1]
    scores["combined"] = math.prod(combined) ** (1 / len(combined))
    # One class everywhere, or the same guess everywhere, is perfectly consistent and dense.
    sound = used.sum() > 1 and information > MIN_INFORMATION * variety
    return {name: float(100 * value) if sound else 0.0 for name, value in scores.items()}


def _my_rows(frames: TrainingFrames | LabelledFrames) -> list[int]:
    rows = frames.scored_rows()
    return [rows[index] for index in distributed.shard(len(rows))]


def _read(model: TrainedModel, frames: Frames, row: int) -> Reading:
    frame = frames.image(row)
    logits = model.logits(frame)[0]
    height, width = (max(1, round(SECOND_VIEW_SCALE * side)) for side in frame.shape[:2])
    second = model.logits(fit_image(frame, (width, height))[:, ::-1].copy())[0].flip(2)
    labels = (_labels(model, view, frame) for view in (logits, second))
    pixels = logits.flatten(1).T.softmax(1)
    drawn = generator(0, 0, row, "snd").choice(len(pixels), min(SND_PIXELS, len(pixels)), False)
    return Reading(
        pixels.mean(0).cpu().numpy(),
        float(_entropy(pixels).mean()),
        float(neighbourhood_density(pixels[torch.from_numpy(drawn)])),
        confusion_matrix(next(labels), next(labels), len(model.classes)),
    )


def _on_source(model: TrainedModel, frames: LabelledFrames, row: int) -> np.ndarray:
    frame = frames.image(row)
    predicted = _labels(model, model.logits(frame)[0], frame)
    return confusion_matrix(frames.label(row), predicted, len(model.classes))


def _labels(model: TrainedModel, logits: Tensor, frame: np.ndarray) -> np.ndarray:
    return upsampled_argmax(logits, frame.shape[:2], model.architecture.align_corners).cpu().numpy()


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
