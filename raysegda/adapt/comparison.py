"""Did adapting help? The baseline against the best adapted model, and the choice between them."""

from dataclasses import asdict, dataclass

import numpy as np

from raysegda.config.criteria import LABELLED, describe
from raysegda.data.metrics import foreground
from raysegda.data.tallies import gain_interval, paired_iou
from raysegda.errors import TrainingError
from raysegda.runs.caveats import PREDICTED_SHARE
from raysegda.storage.files import read_json
from raysegda.sweep.state import Choice, SweepState, TrialState

# Self-training makes any model more consistent. Only a gain beyond this counts as learning.
MIN_CONSISTENCY_GAIN = 1.5
# With no source labels to pull back, a model that only gets surer of itself gains up to 3.
MIN_SOURCE_FREE_GAIN = 4.0
# A class is lost if it keeps under this much of its share of the baseline's predictions.
LOST_SHARE, MIN_SHARE = 0.2, 1e-4


@dataclass(frozen=True)
class Comparison:
    chosen: str  # "adapted" or "baseline"
    baseline: str  # the trials' names
    adapted: str
    gain: float  # in the mean over the classes
    interval: tuple[float, float] | None  # 95%, over the images
    rows: list[list[str]]  # by class, the header first
    verdict: list[str]  # sentences


def choose(state: SweepState) -> Choice:
    for trial in state.trials:
        if trial.progress.status == "failed":
            raise TrainingError(f"{trial.name} failed: {trial.run.error.read_bytes().decode()}")
    baselines, adapted = (
        [trial for cell in state.cells if cell.role == role for trial in cell.trials]
        for role in ("baseline", "swept")
    )
    best = next((trial for trial in state.ranked if trial in adapted), adapted[0])
    baseline = next(trial for trial in baselines if trial.seed == best.seed)
    labelled = state.criterion in LABELLED
    comparison = compare(baseline, best, labelled)
    return Choice(
        getattr(comparison, comparison.chosen),
        describe(state.criterion if labelled else "consistency")
        if labelled or not best.run.experiment().config.data.labelled
        else "its training on data.labelled, with no score to go by",
        {"chosen": comparison.chosen, "comparison": asdict(comparison)},
    )


def compare(baseline: TrialState, adapted: TrialState, labelled: bool) -> Comparison:
    experiment, config = baseline.run.experiment(), adapted.run.experiment().config
    scored = [name not in experiment.config.data.unscored for name in experiment.classes]
    classes = [name for name, kept in zip(experiment.classes, scored, strict=True) if kept]
    tallies = [
        np.array(read_json(trial.run.tallies)["val" if labelled else "consistency"])[..., scored]
        for trial in (baseline, adapted)
    ]
    before, after = paired_iou(tallies[0], tallies[1], np.ones(len(tallies[0])))
    means = float(np.nanmean(before)), float(np.nanmean(after))
    gain, interval = means[1] - means[0], gain_interval(*tallies)
    shares = [
        [trial.final[PREDICTED_SHARE + name] for name in classes] for trial in (baseline, adapted)
    ]
    measure = "IoU" if labelled else "consistency"
    rows = [["class", f"baseline {measure}", "adapted", "change", "share of pixels", "adapted"]]
    for name, old, new, *share in zip(classes, before, after, *shares, strict=True):
        rows.append([name, *_change(old, new), *(f"{value:.2%}" for value in share)])
    rows.append(["mean", *_change(*means), "", ""])
    if labelled and (name := foreground(classes)):
        dice = (trial.final["val/dice"] for trial in (baseline, adapted))
        rows.append([f"{name} Dice", *_change(*dice), "", ""])
    lost = [
        name
        for name, old, new in zip(classes, *shares, strict=True)
        if old >= MIN_SHARE and new < LOST_SHARE * old
    ]
    evidence = f"{means[0]:.1f} to {means[1]:.1f} on {len(tallies[0]):,} images"
    evidence += (
        f" (95% interval of the change: {interval[0]:+.1f} to {interval[1]:+.1f})"
        if interval
        else ""
    )
    if labelled:
        helped, verdict = _with_labels(gain, interval, evidence)
    elif config.data.labelled:
        helped, verdict = _with_training_labels(evidence)
    elif config.model.renormalise and not lost and (interval or (gain, gain))[1] >= 0:
        helped, verdict = _with_new_statistics(evidence)
    else:
        least = MIN_CONSISTENCY_GAIN if config.source.enabled else MIN_SOURCE_FREE_GAIN
        helped, verdict = _without_labels(gain > least, interval, evidence, lost)
    chosen = "adapted" if helped else "baseline"
    return Comparison(chosen, baseline.name, adapted.name, gain, interval, rows, verdict)


def _change(old: float, new: float) -> list[str]:
    return [
        text.replace("+nan", "–").replace("nan", "–")
        for text in (f"{old:.1f}", f"{new:.1f}", f"{new - old:+.1f}")
    ]


def _with_labels(
    gain: float, interval: tuple[float, float] | None, evidence: str
) -> tuple[bool, list[str]]:
    sure = interval is not None and interval[0] * interval[1] > 0
    if gain > 0:
        answer = "Adapting helped" if sure else "Adapting may have helped, within noise"
    else:
        answer = "Adapting did not help, so the baseline is kept"
    return gain > 0, [
        f"{answer}: mIoU went from {evidence}.",
        "The labels of the validation images chose the model, so its score there is a little "
        "optimistic. The interval covers the choice of images, not that of the seed.",
    ]


def _with_training_labels(evidence: str) -> tuple[bool, list[str]]:
    return True, [
        "The adapted model is kept, because it has learnt from labels of the target and the "
        f"baseline has not. Consistency went from {evidence}.",
        "That does not measure accuracy. For proof, give other labelled target images as --val.",
    ]


def _with_new_statistics(evidence: str) -> tuple[bool, list[str]]:
    """With the source's statistics a network can be far off, and no less consistent."""
    return True, [
        "The adapted model is kept, because its BatchNorm statistics are the target's and it is "
        f"not clearly less consistent: consistency went from {evidence}.",
        "That does not measure accuracy. For proof, give labelled target images as --val.",
    ]


def _without_labels(
    gained: bool, interval: tuple[float, float] | None, evidence: str, lost: list[str]
) -> tuple[bool, list[str]]:
    helped = gained and (interval is None or interval[0] > 0) and not lost
    answer = "Adapting probably helped" if helped else "Adapting showed no clear gain"
    if lost:
        answer = f"Adapting all but erased {', '.join(lost)}"
    kept = "" if helped else ", so the baseline is kept"
    return helped, [
        f"{answer}{kept}: consistency went from {evidence}.",
        "Consistency is how well the masks of an image and of its smaller mirror image agree. It "
        "needs no labels, and is a sign of accuracy, not a measure of it. For proof, label a few "
        "target images and give them as --val.",
    ]
