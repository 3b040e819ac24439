"""The strong augmentation of a frozen encoder's tokens, which cannot be recoloured."""

from dataclasses import replace

from raysegda.parts.base import Group, Part, View, on_device


class TokenDropout(Part):
    """The student must find the teacher's labels from a part of each crop's channels."""

    def mix(self, group: Group, view: View) -> View:
        if view.tokens is None:
            return view
        share = self.config.mix.token_dropout
        kept = group.rng("token dropout").random((*view.tokens.shape[:2], 1, 1)) >= share
        return replace(view, tokens=view.tokens * on_device(kept / (1 - share), view.tokens))
