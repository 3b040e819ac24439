"""Awkward timm encoders work, or are refused before the first step."""

import numpy as np
import pytest
import timm
import torch
from helpers import experiment, learner_and_plan, take_steps

from raysegda.errors import InputError
from raysegda.models.encoders.generic import TimmEncoder
from raysegda.runs.preflight import check_inputs


def settings(tiny, name, **others):
    return tiny | {"model.encoder": name, "model.pretrained": False} | others


@pytest.mark.parametrize("name", ["hrnet_w18_small", "dla34"])
def test_encoder_that_joins_strides_takes_any_size(name, tiny):
    chosen = settings(tiny, name, **{"data.crop": 72})
    check_inputs([experiment("source-only", chosen)])
    model = learner_and_plan("source-only", chosen)[0].model()
    model.network.eval()
    for size in [(288, 432), (33, 75)]:
        assert model.segment(np.zeros((*size, 3), np.uint8)).shape == size


@pytest.mark.parametrize("name", ["fastvit_t8", "mobileone_s0"])
def test_encoder_with_a_narrow_strided_convolution_trains(name, tiny):
    learner, plan = learner_and_plan("source-only", settings(tiny, name, **{"data.crop": 192}))
    assert take_steps(learner, plan, 2)[1]["loss/source"].isfinite()


def test_subsampling_first_leaves_the_features_as_timm_computes_them():
    ours, plain = (
        TimmEncoder(False, "repvgg_a0", False),
        timm.create_model("repvgg_a0", features_only=True),
    )
    plain.load_state_dict(ours.network.state_dict())
    images = torch.rand(2, 3, 75, 98)
    torch.testing.assert_close(ours.eval()(images), plain.eval()(images)[-4:])


def test_batch_of_one_is_refused_where_batch_norm_needs_two(tiny):
    chosen = settings(tiny, "resnest14d", **{"data.batch": 1})
    with pytest.raises(InputError, match=r"resnest14d .* data\.batch=2, or model\.frozen_norm"):
        check_inputs([experiment("source-only", chosen)])
    for remedy in ({"data.batch": 2}, {"model.frozen_norm": True}):
        check_inputs([experiment("source-only", chosen | remedy)])
        steps = take_steps(*learner_and_plan("dacs", chosen | remedy), 1)
        assert steps[0]["loss/source"].isfinite()


def test_encoder_that_cannot_take_the_frames_is_refused(tiny):
    chosen = settings(tiny, "inception_v3", **{"data.crop": 128, "data.target_size": [64, 48]})
    with pytest.raises(InputError, match="cannot segment an image of 48×48"):
        check_inputs([experiment("source-only", chosen)])
