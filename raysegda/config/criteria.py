"""The scores that can choose a model. Higher is better. train/label_free.py computes them."""

from typing import Literal

Criterion = Literal["miou", "dice", "combined", "consistency", "information", "snd", "source"]

LABELLED: tuple[Criterion, ...] = ("miou", "dice")
LABEL_FREE: tuple[Criterion, ...] = ("combined", "consistency", "information", "snd", "source")
DEFAULT_LABEL_FREE: Criterion = "combined"


def metric_of(criterion: str) -> str:
    return f"val/{criterion}" if criterion in LABELLED else f"label_free/{criterion}"


def describe(criterion: str) -> str:
    if criterion in LABELLED:
        return f"{'mIoU' if criterion == 'miou' else 'Dice'} on the labels of data.val"
    return f"the criterion `{criterion}`, without target labels"
