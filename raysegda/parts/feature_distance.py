"""DAFormer's feature distance: keep thing classes close to the pretrained encoder's features."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.models.encoders import build_encoder
from raysegda.models.heads import Output
from raysegda.models.trained import place
from raysegda.parts.base import Context, Group, Part, Values, View
from raysegda.parts.pixels import histogram

MIN_FILL = 0.75


def thing_cells(labels: Tensor, things: Tensor, size: torch.Size) -> Tensor:
    """The feature cells whose block of labels is at least 75% one of the classes `things`."""
    cells = torch.arange(len(labels) * size.numel(), device=labels.device)
    cell_of = F.interpolate(cells.view(-1, 1, *size).double(), labels.shape[-2:])[:, 0].long()
    counts = histogram(cell_of * (VOID + 1) + labels, len(cells) * (VOID + 1)).view(len(cells), -1)
    return (counts[:, things].amax(1) >= MIN_FILL * counts.sum(1)).view(-1, *size)


class FeatureDistance(Part):
    things: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        model = self.config.model
        # Another library's encoder is held to the features that it came with.
        own = model.head == "own"
        encoder = (
            deepcopy(context.student.encoder) if own else build_encoder(model, model.pretrained)
        )
        place(encoder.requires_grad_(False).eval(), context.student.mean.device)
        for layer in encoder.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(context.dtype)  # as autocast would at each step
        # Not a submodule, which keeps these fixed weights out of every checkpoint.
        self._frozen = (encoder,)
        things = [context.classes.index(name) for name in self.config.feature_distance.classes]
        self.register_buffer("things", torch.tensor(things), persistent=False)

    def fixed_networks(self) -> list[nn.Module]:
        return list(self._frozen)

    def losses(self, group: Group, view: View, output: Output) -> Values:
        if view.name != "source":
            return {}
        with torch.no_grad():
            reference = self._frozen[0](self.context.student.encoder_input(view.images))[-1]
        distance = torch.linalg.vector_norm(output.features[-1].float() - reference.float(), dim=1)
        selected = thing_cells(view.labels, self.things, distance.shape[-2:])
        mean = (distance * selected).sum() / selected.sum().clamp(min=1)
        return {"feature_distance": self.config.feature_distance.weight * mean}
