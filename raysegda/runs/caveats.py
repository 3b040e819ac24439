"""What a finished run's headline score hides."""

from collections.abc import Collection, Mapping

from raysegda.runs.directory import RunDirectory

NEAR_ZERO_IOU = 5.0
# The share of the target's pixels that the model gives each class. train.label_free logs it.
PREDICTED_SHARE = "predicted/share/"


def weak_classes(iou: Mapping[str, float | None], unscored: Collection[str] = ()) -> str | None:
    """A sentence that names each class at or near zero. Without an IoU, it is never predicted."""
    weak = [
        f"{name} (never labelled or predicted)" if score is None else f"{name} (IoU {score:.1f})"
        for name, score in iou.items()
        if name not in unscored and (score or 0) < NEAR_ZERO_IOU
    ]
    return f"The model all but misses these classes: {', '.join(weak)}." if weak else None


def caveats(run: RunDirectory) -> list[str]:
    """Sentences for wherever the run's score is shown."""
    result, experiment = run.result(), run.experiment()
    unscored, found = experiment.config.data.unscored, []
    if experiment.seen_val:
        found.append(
            f"The score is not held out: {experiment.seen_val:,} of the images in data.val are "
            "also in the labelled training data. Remove them from one or the other."
        )
    if result and result.iou:
        found += filter(None, [weak_classes(result.iou, unscored)])
    elif result:
        final = run.final_metrics()
        scored = [name for name in experiment.classes if name not in unscored]
        if never := [name for name in scored if final.get(PREDICTED_SHARE + name) == 0]:
            found.append(f"The model never predicts {', '.join(never)} on the images tried.")
    return found
