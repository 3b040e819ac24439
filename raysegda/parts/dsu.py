"""DSU: noise on each source image's mean and contrast, as in its segmentation code."""

from torch import Tensor

from raysegda.parts.base import Group, Part, on_device

EPSILON = 1e-6


def perturb_statistics(images: Tensor, noise: Tensor) -> Tensor:
    """`noise` is 2×N×C×1×1, in units of each statistic's spread across the batch."""
    mean = images.mean((2, 3), keepdim=True)
    deviation = (images.var((2, 3), keepdim=True) + EPSILON).sqrt()
    new_mean, new_deviation = (
        statistic + draw * (statistic.var(0, keepdim=True) + EPSILON).sqrt()
        for statistic, draw in zip((mean, deviation), noise, strict=True)
    )
    return (images - mean) / deviation * new_deviation + new_mean


class Dsu(Part):
    def prepare(self, group: Group) -> None:
        rng, student = group.rng("dsu"), self.context.student
        if rng.random() < self.config.dsu.probability:
            images = student.standardised(group.source.images)
            noise = on_device(rng.standard_normal((2, *images.shape[:2], 1, 1)), images)
            group.source.images = perturb_statistics(images, noise) * student.std + student.mean
