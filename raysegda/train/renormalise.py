"""Re-estimating BatchNorm's statistics on the target (AdaBN), before source-free training."""

import torch
from torch import nn

from raysegda.data.plan import SamplePlan
from raysegda.models import distributed
from raysegda.models.layers import as_images
from raysegda.models.segmenter import Segmenter
from raysegda.parts.base import evaluating

BATCHES, GROUPS = 8, range(4)


@torch.no_grad()
def renormalise(network: Segmenter, plan: SamplePlan) -> None:
    """Each statistic becomes its mean over the first batches of the sample plan."""
    momenta = {m: m.momentum for m in network.modules() if isinstance(m, nn.BatchNorm2d)}
    with evaluating(network):
        for norm in momenta:
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None
        for step in range(BATCHES if momenta else 0):
            pixels = torch.from_numpy(plan.batch(step, GROUPS)["target"])
            network(as_images(pixels.to(network.mean.device)))
        distributed.synchronise_norms(network)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
