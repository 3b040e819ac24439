"""DTU's score on a frozen encoder, against the student's whole forward pass."""

import numpy as np
import pytest
import torch
from helpers import learner_and_plan
from torch.testing import assert_close

from raysegda.data.seeding import generator
from raysegda.models.detail import DetailHead
from raysegda.models.layers import as_images
from raysegda.parts.base import evaluating
from raysegda.parts.dtu import centre_logits, certainty, neighbourhood_density, neighbourhoods


@pytest.mark.parametrize("seed", range(8))
def test_logits_of_single_cells_are_the_heads_at_every_edge_too(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    count, height, width = rng.integers(1, 5, 3).tolist()
    head, tokens = DetailHead(6, 8, 3, 2).eval(), torch.randn(count, 6, height, width)
    whole = head([tokens], torch.rand(count, 3, 32, 32)).coarse.movedim(1, 3).flatten(0, 2)
    positions = rng.permutation(len(whole))
    assert_close(centre_logits(head, neighbourhoods(tokens, positions)), whole[positions])


@pytest.mark.parametrize("kind", ["snd", "entropy"])
def test_scores_and_vote_are_those_of_whole_passes(kind, frozen):
    settings = {"teacher.update": "dtu", "teacher.score": kind, "teacher.start": 0}
    settings |= {"strong_view.enabled": True, "data.batch": 3, "train.steps": 20}
    learner, plan = learner_and_plan("self-training", frozen | settings)
    learner.begin_phase(0)

    @torch.no_grad()
    def score(step):
        batch = plan.batch(step, [0])
        tokens = learner.context.crop_tokens("target", batch["target_pick"])
        with evaluating(learner.student):
            coarse = learner.student(as_images(torch.tensor(batch["target"])), tokens).coarse
        cells = coarse.softmax(1).movedim(1, 3).flatten(0, 2)
        drawn = cells[generator(0, step, 0, "snd").choice(len(cells), 100, replace=False)]
        return neighbourhood_density(drawn) if kind == "snd" else certainty(drawn)

    before = []
    for step in range(9):
        assert_close(learner.parts["teacher"].scores.flatten(), torch.tensor(before))
        before.append(score(step))
        values = learner.step(step, plan.batch(step, [0]))
    rose = [score(step) > old for step, old in enumerate(before)]
    assert float(values["dtu/gain_rate"]) == pytest.approx(np.mean(rose))
