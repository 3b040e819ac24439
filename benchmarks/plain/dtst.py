"""The DT-ST step with DTU, and TCR's pass over the target images."""

from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plain.daformer import recoloured
from plain.networks import CLASSES, DeepLabV2, resize
from raysegda.parts.dtu import CHECK_EVERY, FIRST_CHECK, neighbourhood_density


class DtstStep:
    """It leaves out TCR's paste, which only makes it quicker."""

    def __init__(self, device: torch.device, crop: tuple[int, int], interval: int) -> None:
        self.student = DeepLabV2().to(device)
        self.teacher = deepcopy(self.student).requires_grad_(False)
        trained = [p for p in self.student.parameters() if p.requires_grad]
        self.optimiser = torch.optim.SGD(trained, 2.5e-4, 0.9, weight_decay=5e-4)
        self.device, self.crop, self.interval = device, crop, interval
        self.remembered: list[tuple[Tensor, float]] = []

    def __call__(self, step: int, batch: dict[str, Tensor]) -> None:
        target = batch["target"].to(self.device)
        window = ..., slice(self.crop[1]), slice(self.crop[0])
        self.remembered.append((target, self.score(target)))
        with torch.no_grad():
            soft = resize(self.teacher(target)[0], target.shape[2:], True)[window].softmax(1)
        confidence, labels = soft.max(1)
        peaks = soft.flatten(2).amax(2).gather(1, labels.flatten(1)).view_as(labels)
        labels[confidence <= (0.8 * peaks).clamp(min=0.2)] = 255
        images = recoloured(target, blur=False)[window]
        logits = resize(self.student(images)[0], images.shape[2:], True)
        loss = F.cross_entropy(logits, labels, ignore_index=255, reduction="none").mean()
        loss = loss + 0.5 * F.softplus(logits[soft <= 1 / CLASSES]).mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

        waited = len(self.remembered)
        if waited == self.interval:
            for mean, own in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                mean.data[:] = 0.99 * mean.data + 0.01 * own.data
            self.remembered.clear()
        elif waited >= FIRST_CHECK and waited % CHECK_EVERY == 0:
            self.gain_rate = np.mean([self.score(seen) > was for seen, was in self.remembered])

    @torch.no_grad()
    def score(self, images: Tensor) -> float:
        pixels = self.student(images)[0].softmax(1).permute(0, 2, 3, 1).flatten(0, 2)
        return neighbourhood_density(pixels[torch.randperm(len(pixels))[:100]]).item()

    @torch.no_grad()
    def label_frame(self, frame: Tensor) -> np.ndarray:
        logits = resize(self.teacher(frame.to(self.device))[0], frame.shape[2:], True)
        return logits.softmax(1).cpu().numpy().argmax(1)
