"""HRDA: the whole crop at half resolution, fused with windows of it at full resolution."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.config.schema import HRDA_MULTIPLE, Architecture
from raysegda.models.heads import Output, build_head
from raysegda.models.layers import resize, stretch_to_multiple
from raysegda.models.losses import Criterion
from raysegda.models.segmenter import Segmenter
from raysegda.models.windows import Window, average, cut, shrunk, sliding

DETAIL_WEIGHT = 0.1


class Hrda(Segmenter):
    """Trains on one random detail window. In eval mode, nine windows cover the image."""

    def __init__(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> None:
        super().__init__(architecture, class_count, pretrained)
        kind = "deeplabv2" if architecture.head == "deeplabv2" else "mlp"
        self.attention = build_head(kind, architecture, self.encoder.channels, class_count)

    def encoder_input(self, images: Tensor) -> Tensor:
        return self.normalise(resize(images, [side // 2 for side in images.shape[-2:]]))

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Output:
        images = stretch_to_multiple(images, HRDA_MULTIPLE)
        size = images.shape[-2:]
        output = super().forward(images)
        attention = self.attention(output.features, images).logits.sigmoid()
        stride = size[0] // (2 * attention.shape[-2])
        fused_size = [side // stride for side in size]
        if self.training:
            window = self.draw_window(size, 2 * stride)
            output.detail = self._detail(cut(images, window)), window
            detail = _placed(output.detail[0].logits, shrunk(window, stride), fused_size)
            inside = shrunk(window, 2 * stride)
            attention = _placed(cut(attention, inside), inside, list(attention.shape[-2:]))
        else:
            windows = sliding(size, [side // 2 for side in size])
            pieces = self._detail(torch.cat([cut(images, window) for window in windows])).logits
            detail = average(pieces.split(len(images)), [shrunk(w, stride) for w in windows])
        context = resize((1 - attention) * output.logits, fused_size)
        output.logits = context + resize(attention, fused_size) * detail
        return output

    def draw_window(self, size: torch.Size, step: int) -> Window:
        """Half of each side, the same for the whole batch."""
        # Drawn on the host, from the seed that the step has given to torch.
        rng = np.random.default_rng(torch.default_generator.initial_seed())
        top, left = (step * int(rng.integers(side // 2 // step)) for side in size)
        return slice(top, top + size[0] // 2), slice(left, left + size[1] // 2)

    def _detail(self, images: Tensor) -> Output:
        return self.decode(self.encoder(self.normalise(images)), images)

    def loss(self, output: Output, labels: Tensor, weights: Tensor, criterion: Criterion) -> Tensor:
        fused = super().loss(output, labels, weights, criterion)
        if output.detail is None:
            return fused
        detail, window = output.detail
        own = super().loss(detail, cut(labels, window), cut(weights, window), criterion)
        return fused.lerp(own, DETAIL_WEIGHT)


def _placed(maps: Tensor, window: Window, size: list[int]) -> Tensor:
    """`maps` at `window`, on zeros."""
    rows, columns = window
    return F.pad(maps, (columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop))
