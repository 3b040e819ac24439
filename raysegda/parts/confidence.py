"""Plain pseudo-labels, weighted by the share of confident pixels (Eq. 5)."""

from raysegda.parts.base import Group, Part, Values, View
from raysegda.parts.pixels import share


class ConfidenceWeight(Part):
    def label(self, group: Group) -> Values:
        # One weight for the whole group, as in DAFormer's code.
        quality = share(group.confidence > self.config.pseudo.threshold, group.valid)
        group.pseudo = View(
            "target", group.crop, group.teacher_labels, quality * group.usable, group.crop_tokens
        )
        return {}
