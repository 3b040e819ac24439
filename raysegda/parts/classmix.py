"""ClassMix: paste half of the source's classes onto the target."""

import torch
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.pixels import histogram
from raysegda.parts.tokens import blend

LABEL_VALUES = VOID + 1


def class_mask(labels: Tensor, priority: Tensor) -> Tensor:
    """Per image, the pixels of its ⌈n/2⌉ first choices among the n values in the whole group.

    `priority` is N×256 in [0, 1), lowest first. Void counts as a value, as in DAFormer.
    """
    present = histogram(labels, LABEL_VALUES) > 0
    rank = (priority + ~present).argsort(dim=1, stable=True).argsort(dim=1)
    chosen = rank < (present.sum() + 1) // 2
    return chosen.gather(1, labels.flatten(1)).view_as(labels)


def paste(group: Group, view: View, donor: View, mask: Tensor) -> View:
    group.pasted = group.pasted | mask
    return View(
        view.name,
        torch.where(mask[:, None], donor.images, view.images),
        torch.where(mask, donor.labels, view.labels),
        torch.where(mask, donor.weights, view.weights),
        blend(view.tokens, donor.tokens, mask[:, None]),
    )


class ClassMix(Part):
    def mix(self, group: Group, view: View) -> View:
        labels = group.source.labels
        priority = on_device(group.rng("classmix").random((len(labels), LABEL_VALUES)), labels)
        return paste(group, view, group.source, class_mask(labels, priority))
