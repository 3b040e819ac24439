"""Some source crops lose their colour, as in the training of DT-ST's source models."""

from dataclasses import replace

from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.colour import greyed


class Greyscale(Part):
    def restyle(self, group: Group, view: View) -> View:
        images = view.images
        chosen = group.rng("greyscale").random(len(images)) < self.config.source.greyscale
        amounts = on_device(chosen[:, None, None, None], images)
        return replace(view, images=images.lerp(greyed(images), amounts))
