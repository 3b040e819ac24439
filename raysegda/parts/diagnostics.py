"""What the pseudo-labels are like, and whether the student agrees with the teacher."""

from raysegda.data.images import VOID
from raysegda.models.heads import Output
from raysegda.parts.base import Group, Part, Values, View
from raysegda.parts.pixels import histogram, nearest, share


class Diagnostics(Part):
    def losses(self, group: Group, view: View, output: Output) -> Values:
        if view.name == "target":
            size, pixels = output.logits.shape[-2:], group.valid.sum().clamp(min=1)
            agrees = output.logits.detach().max(1).indices == nearest(group.teacher_labels, size)
            counts = histogram(group.pseudo.labels, VOID + 1)[: len(self.context.classes)]
            group.diagnostics |= {
                "pseudo/agreement": share(agrees, nearest(group.valid & ~group.pasted, size)),
                "pseudo/weight": group.pseudo.weights.sum() / pixels,
                "pseudo/share": counts / pixels,
            }
        return {}
