"""The pseudo-label refinement network (Eq. 6 to 13). docs/methods.md gives our reading."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.data.plan import PADDING
from raysegda.models.heads import DROPOUT, MlpFusion, Output
from raysegda.models.layers import classifier, resize
from raysegda.models.losses import Criterion
from raysegda.parts.base import Context, Group, Part, Values, View, on_device
from raysegda.parts.classmix import paste
from raysegda.parts.fourier import swap_amplitude
from raysegda.parts.pixels import most_likely, nearest, share


class RefinementDecoder(nn.Module):
    """An MLP head on features and logits, giving refined logits and the noise mask's logit."""

    def __init__(self, channels: Sequence[int], width: int, class_count: int) -> None:
        super().__init__()
        self.fusion = MlpFusion([*channels, class_count], width)
        self.classifier = classifier(width, class_count + 1)

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        """The features' share of the fusion, the same for clean and perturbed logits."""
        return self.fusion.total(features)

    def forward(self, embedded: Tensor, logits: Tensor, dropout: bool) -> tuple[Tensor, Tensor]:
        fused = resize(embedded, logits.shape[-2:]) + self.fusion.term(-1, logits)
        hidden = F.dropout2d(self.fusion.fuse.activate(fused), DROPOUT, training=dropout)
        output = self.classifier(hidden).float()
        return output[:, :-1], output[:, -1:]


class Prn(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = self.config.prn
        channels = context.student.encoder.channels
        self.decoder = RefinementDecoder(channels, self.config.model.width, len(context.classes))

    def refine(self, output: Output) -> tuple[Tensor, Tensor]:
        """Refined logits, and the pixels that it distrusts."""
        refined, noise = self.decoder(self.decoder.embed(output.features), output.logits, False)
        return refined, noise[:, 0] > 0

    def label(self, group: Group) -> Values:
        source, target = group.source_output, group.teacher_output
        embedded = self.decoder.embed(target.features)
        with torch.no_grad():
            refined, noise = self.decoder(embedded, target.logits, dropout=False)
        warming_up = group.age < self.config.warmup_steps
        if not warming_up:
            self._relabel(group, refined, noise)

        # Eq. 12's labels are PRN's own. τ2 picks among them, and after warm-up the mask too.
        confidence, own_labels = most_likely(refined)
        trusted = confidence > self.settings.threshold
        if self.settings.noise_mask and not warming_up:
            clean = noise[:, 0] <= 0
            trusted = clean if self.settings.revision == 1 else trusted & clean
        trusted &= nearest(group.target_region != PADDING, trusted.shape[-2:])

        source_losses = self._denoising_losses(
            group,
            "source",
            self.decoder.embed(source.features),
            (source.logits, target.logits),
            (group.source.labels, group.source.weights),
        )
        target_losses = self._denoising_losses(
            group, "target", embedded, (target.logits, source.logits), (own_labels, trusted)
        )
        return {  # Eq. 15
            **{name: self.settings.source_weight * loss for name, loss in source_losses.items()},
            **{name: self.settings.target_weight * loss for name, loss in target_losses.items()},
        }

    def _denoising_losses(
        self,
        group: Group,
        domain: str,
        embedded: Tensor,
        logits_and_style: tuple[Tensor, Tensor],
        labels_and_weights: tuple[Tensor, Tensor],
    ) -> Values:
        """Eq. 7, 9 and 10 on the source; Eq. 11, 12 and 13 on the target."""
        logits, style = logits_and_style
        rng = group.rng(f"prn {domain}")
        band = on_device(rng.uniform(*self.settings.band, (len(logits), 1, 1, 1)), logits)
        partners = on_device(rng.integers(len(style), size=len(logits)), style).long()
        perturbed = swap_amplitude(logits, style[partners], band)
        group.seed_torch(f"prn {domain} dropout")
        refined, noise = self.decoder(embedded, perturbed, dropout=True)
        cross_entropy = Criterion(self.config.model.align_corners)
        losses = {f"prn_{domain}_ce": cross_entropy(refined, *labels_and_weights)}
        if self.settings.noise_mask:
            flipped = perturbed.max(1, keepdim=True).indices != logits.max(1, keepdim=True).indices
            losses[f"prn_{domain}_bce"] = F.binary_cross_entropy_with_logits(noise, flipped.float())
        return losses

    def _relabel(self, group: Group, refined: Tensor, noise: Tensor) -> None:
        valid = group.valid
        confidence, labels = most_likely(group.to_crop(refined))
        if self.settings.noise_mask:
            group.noisy = (group.to_crop(noise)[:, 0] > 0) & valid
            group.diagnostics["prn/noisy_share"] = share(group.noisy, valid)
            reliable = ~group.noisy  # Eq. 6
        else:
            reliable = confidence > self.config.pseudo.threshold  # Eq. 5
        group.diagnostics["prn/changed_share"] = share(labels != group.teacher_labels, valid)
        group.pseudo.labels = labels.masked_fill(~valid, VOID)
        group.pseudo.weights = share(reliable, valid, (1, 2))[:, None, None] * group.usable

    def mix(self, group: Group, view: View) -> View:
        if group.noisy is None or not self.settings.replace_noisy:
            return view
        donors = group.source
        if self.settings.revision > 1:  # Not ClassMix's own, which would paste more of one image.
            drawn = group.rng("prn donors").integers(len(view.images), size=len(view.images))
            donors = donors.reordered(on_device(drawn, view.images).long())
        return paste(group, view, donors, group.noisy)
