"""The scores that can choose a model. Higher is better. train/label_free.py computes them."""

from typing import Literal

Criterion = Literal["miou", "combined", "consistency", "information", "snd", "source"]

LABEL_FREE: tuple[Criterion, ...] = ("combined", "consistency", "information", "snd", "source")
DEFAULT_LABEL_FREE: Criterion = "combined"


def metric_of(criterion: str) -> str:
    return "val/miou" if criterion == "miou" else f"label_free/{criterion}"


def describe(criterion: str) -> str:
    if criterion == "miou":
        return "mIoU on the labels of data.val"
    return f"the criterion `{criterion}`, without target labels"
