"""The DAFormer step, with HRDA or MIC on top."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plain.networks import CLASSES, DAFormer, Hrda, resize
from raysegda.parts.photometric import JITTERS

THINGS = [6, 7, *range(11, 19)]


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | float) -> Tensor:
    logits = resize(logits, labels.shape[1:])
    losses = F.cross_entropy(logits, labels, ignore_index=255, reduction="none")
    return (losses * weights).mean()


def recoloured(image: Tensor, blur: bool) -> Tensor:
    """One image at a time. The reference blurs every other step, with a dense kernel."""
    for jitter in JITTERS:
        image = jitter(image, 0.4 * torch.rand(1, 1, 1, 1).to(image) - 0.2).clamp(0, 1)
    if not blur:
        return image
    radius = image.shape[2] // 20
    taps = (-0.5 * torch.arange(-radius, radius + 1).to(image) ** 2).softmax(0)
    kernel = (taps[:, None] * taps).expand(3, 1, -1, -1)
    return F.conv2d(F.pad(image, [radius] * 4, mode="reflect"), kernel, groups=3)


class DaformerStep:
    def __init__(self, device: torch.device, hrda: bool = False, mic: bool = False) -> None:
        self.student = (Hrda if hrda else DAFormer)().to(device)
        self.reference = deepcopy(self.student.encoder).requires_grad_(False).eval()
        self.teacher = deepcopy(self.student).requires_grad_(False).eval()
        for module in self.teacher.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        self.optimiser = torch.optim.AdamW([{"params": p} for p in self.student.parameters()], 6e-5)
        self.device, self.mic = device, mic

    def __call__(self, step: int, batch: dict[str, Tensor]) -> None:
        source, target = batch["source"].to(self.device), batch["target"].to(self.device)
        labels = batch["source_label"].to(self.device)
        self.optimiser.zero_grad()
        for mean, own in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            mean.data[:] = 0.999 * mean.data + 0.001 * own.data

        logits, features = self.student(source)
        self.backward(cross_entropy(logits, labels, 1), retain_graph=True)
        self.backward(0.005 * self.feature_distance(source, labels, features))

        with torch.no_grad():
            scores = resize(self.teacher(target)[0], labels.shape[1:])
            confidence, pseudo = scores.softmax(1).max(1)
        weight = (confidence >= 0.968).float().mean().item()
        images, mixed_labels, weights = [], [], []
        for index, label in enumerate(labels):
            present = labels.unique()
            mask = torch.isin(label, present[torch.randperm(len(present))[: -(-len(present) // 2)]])
            image = torch.where(mask, source[index], target[index])
            images.append(recoloured(image[None], blur=step % 2 == 0))
            mixed_labels.append(torch.where(mask, label, pseudo[index]))
            weights.append(torch.where(mask, 1, weight))
        logits = self.student(torch.cat(images))[0]
        self.backward(cross_entropy(logits, torch.stack(mixed_labels), torch.stack(weights)))
        if self.mic:
            kept = torch.rand(len(target), 1, 16, 16, device=self.device) > 0.7
            masked = recoloured(target, step % 2 == 0) * F.interpolate(
                kept.float(), target.shape[2:]
            )
            self.backward(cross_entropy(self.student(masked)[0], pseudo, weight))
        self.optimiser.step()

    def feature_distance(self, source: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        with torch.no_grad():
            reference = self.reference(self.student.encoder_input(source))[-1]
        one_hot = F.one_hot(labels.clamp(max=CLASSES), CLASSES + 1).permute(0, 3, 1, 2).float()
        fill = F.avg_pool2d(one_hot, labels.shape[1] // features.shape[2])
        return (features - reference).norm(dim=1)[fill[:, THINGS].amax(1) >= 0.75].mean()

    @staticmethod
    def backward(loss: Tensor, retain_graph: bool = False) -> None:
        loss.item()  # logged at once
        loss.backward(retain_graph=retain_graph)
