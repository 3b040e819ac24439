"""Plain pseudo-labels, weighted by the share of confident pixels (Eq. 3 and 5)."""

from raysegda.data.images import VOID
from raysegda.parts.base import Group, Losses, Part, View
from raysegda.parts.pixels import most_likely, share


class ConfidenceWeight(Part):
    def label(self, group: Group) -> Losses:
        confidence, labels = most_likely(group.to_crop(group.teacher_output.logits))
        valid = group.target_valid
        group.teacher_labels = labels.masked_fill(~valid, VOID)
        # One weight for the whole group, as in DAFormer's code.
        quality = share(confidence > self.config.pseudo.threshold, valid)
        group.pseudo = View("target", group.target, group.teacher_labels, quality * valid)
        return {}
