"""Scores in words and rows, for the terminal and for the HTML report."""

from raysegda.data.metrics import ByClass, Scores, headline, mean_score


def table(scores: Scores) -> list[list[str]]:
    """The header, a row for each class with the foreground first, and the means."""
    columns: dict[str, ByClass] = {
        "IoU": scores.iou,
        "Dice": scores.dice,
        "precision": scores.precision,
        "recall": scores.recall,
        "boundary": scores.boundary or dict.fromkeys(scores.iou),
        **{f"IoU {name} ({own.count})": own.iou for name, own in scores.conditions.items()},
    }
    classes = sorted(scores.iou, key=lambda name: name != scores.foreground)
    rows = [[name, *(_shown(column[name]) for column in columns.values())] for name in classes]
    # A class that is never predicted has no precision, so that mean would flatter.
    means = [
        "" if title in ("precision", "recall") else _shown(mean_score(column, scores.left_out))
        for title, column in columns.items()
    ]
    return [["class", *columns], *rows, ["mean", *means]]


def sentences(scores: Scores) -> list[str]:
    scored = len(scores.iou) - len(scores.left_out)
    lines = [
        f"{headline(scores.miou, scores.iou)} over {scored} classes, "
        f"{scores.count} images of {scores.split}"
    ]
    if absent := [name for name in scores.left_out if scores.iou[name] is None]:
        lines.append(f"Left out, as neither labelled nor predicted: {', '.join(absent)}")
    if unscored := [name for name in scores.left_out if name not in absent]:
        lines.append(f"Left out by the model's data.unscored: {', '.join(unscored)}")
    lines += [f"mIoU {v:.2f} for {name}, as papers report it" for name, v in scores.subsets.items()]
    return lines + scores.caveats


def _shown(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"
