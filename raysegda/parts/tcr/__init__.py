"""DT-ST's training-consistency based resampling: paste reliable pixels of the rarer classes."""

import numpy as np
import torch
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.models import distributed
from raysegda.models.copying import sent
from raysegda.models.layers import as_images
from raysegda.parts.base import Context, Group, Part, Phase, Values, View, evaluating
from raysegda.parts.classmix import paste
from raysegda.parts.tcr.layout import scatter_objects
from raysegda.parts.tcr.ranking import Survey, balanced_weights, choose_donors
from raysegda.parts.tcr.store import MaskStore

# The classes that DT-ST pastes each cover about a quarter of an even share of Cityscapes, or less.
# Pasting larger ones, such as sidewalk, spreads their errors over much of the crop.
RARE = 0.25


def sampling_rates(class_scores: Tensor, eligible: Tensor) -> Tensor:
    """Normalise(1 - ACS) over the eligible classes. All zero if there are none."""
    rates = (1 - class_scores) * eligible
    return rates / rates.sum().clamp(min=1e-12)


class Tcr(Part):
    donors: Tensor  # images × classes: who may give which class
    image_weights: Tensor  # the probability of drawing each target image

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = self.config.tcr
        self._plan = context.plan
        self.history = MaskStore()  # every image's last labels, at the head's resolution
        self.masks = MaskStore()  # the donors' labels, at frame size
        self.register_buffer("donors", torch.zeros(0, len(context.classes), dtype=torch.bool))
        self.register_buffer("image_weights", torch.zeros(0, dtype=torch.float64))

    def begin_phase(self, step: int) -> Phase:
        """Run the reliability pass if it is due."""
        waited = (step - self.config.source_steps) % self.settings.interval
        if waited == 0:
            network = self.context.teacher()
            distributed.synchronise_norms(network)
            with evaluating(network):
                self._rank(Survey(self._plan, self.context.as_model(network), self.settings))
        self._donors_on_host = self.donors.cpu().numpy()
        weights = self.image_weights.tolist() if self.settings.balance_images else None
        return Phase(step + self.settings.interval - waited, weights)

    def _rank(self, survey: Survey) -> None:
        findings = survey.run(self.history if len(self.history) else None)
        donors = choose_donors(np.stack([f.reliability for f in findings]), self.settings.keep)
        if self.settings.classes is not None:
            donors &= np.isin(self.context.classes, self.settings.classes)
        weights = balanced_weights(np.stack([f.present for f in findings]))
        self.history.fill([finding.coarse for finding in findings])
        self.masks.fill([f.mask if d.any() else b"" for f, d in zip(findings, donors, strict=True)])
        self.donors = torch.from_numpy(donors).to(self.donors.device)
        self.image_weights = torch.from_numpy(weights).to(self.donors.device)

    def _rates(self, class_scores: Tensor) -> Tensor:
        eligible = self.donors.any(0)
        if self.settings.classes is None:
            rarest = class_scores.masked_fill(~eligible, 1).min()
            eligible = eligible & (class_scores <= rarest.clamp(min=RARE / len(class_scores)))
        return sampling_rates(class_scores, eligible)

    def _chances(self, group: Group) -> np.ndarray:
        """The host cuts the objects out, and so must wait to hear which classes are wanted."""
        rates = group.diagnostics["tcr/rate"] = self._rates(group.class_scores)
        return rates.double().cpu().numpy()

    def mix(self, group: Group, view: View) -> View:
        chances = self._chances(group)
        if not chances.sum() > 0:
            return view
        rng, chances = group.rng("tcr"), chances / chances.sum()
        count, height, width = view.labels.shape
        kind = np.float32 if self._plan.intake.low else np.uint8
        pixels = np.zeros((count, height, width, view.images.shape[1]), kind)
        labels = np.full((count, height, width), VOID, np.uint8)
        tokens = []
        for canvas in zip(pixels, labels, strict=True):
            wanted = int(rng.choice(len(chances), p=chances))
            row = int(rng.choice(np.flatnonzero(self._donors_on_host[:, wanted])))
            donor = self._plan.target_frame(row), self.masks[row]
            origins = scatter_objects(donor, wanted, self._companions(wanted), canvas, rng)
            if view.tokens is not None:
                cells = view.tokens.shape[-2:]
                tokens.append(self.context.tokens["target"].of_pasted(row, origins, cells))
        pasted_labels = sent(labels, view.labels.device).long()
        images = as_images(sent(pixels, view.labels.device))
        objects = View("donors", images, pasted_labels, torch.ones_like(view.weights))
        objects.tokens = sent(torch.stack(tokens), images.device).float() if tokens else None
        return paste(group, view, objects, pasted_labels != VOID)

    def _companions(self, wanted: int) -> list[int]:
        classes = self.context.classes
        names = {n for team in self.settings.companions if classes[wanted] in team for n in team}
        return sorted(classes.index(name) for name in names)

    def after_step(self, step: int) -> Values:
        return {"tcr/donors": self.donors.sum(0).float()}
