"""These skip without a GPU. They need neither Ray nor MLflow."""

import numpy as np
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from helpers import EVERYTHING, claimed, experiment, failing_at, take_steps
from torch.testing import assert_close

from raysegda import api
from raysegda.data.plan import SamplePlan
from raysegda.models.devices import gpu_problem
from raysegda.models.precision import autocast
from raysegda.train.agreement import TOLERANCE, against_cpu, difference
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop
from raysegda.train.measuring import measure
from raysegda.train.probe import Probe, shortened
from raysegda.train.transfer import overlapped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)
DINOV2 = {"model.encoder": "dinov2_small", "model.pretrained": False, "feature_distance.weight": 0}


def on_gpu(presets, settings):
    resolved = experiment(presets, settings)
    return Learner(resolved.config, resolved.classes, GPU), SamplePlan(resolved.config)


def test_the_wheel_suits_the_card():
    assert gpu_problem() is None


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("head", ["daformer", "detail"])
def test_losses_and_gradients_follow_the_cpus(precision, head, tiny, frozen):
    settings = (frozen if head == "detail" else tiny) | {"model.head": head}
    found = against_cpu(experiment("prn", settings | {"train.precision": precision}), GPU)
    assert difference(*found)[0] < (0.01 if precision == "fp32" else TOLERANCE)


def test_fp32_convolutions_keep_all_their_bits():
    maps, kernel = torch.randn(2, 64, 32, 32), torch.randn(64, 64, 3, 3)
    with autocast(GPU, torch.float32):
        found = F.conv2d(maps.to(GPU), kernel.to(GPU))
    # TF32 would be off by about 0.03.
    assert_close(found.cpu(), F.conv2d(maps, kernel), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("presets", "model"), [("prn mic", "frozen"), ("prn mic hrda", "tiny")])
def test_step_never_waits_for_the_gpu(presets, model, request):
    settings = request.getfixturevalue(model) | {"train.precision": "auto", "teacher.start": 0}
    learner, plan = on_gpu(presets, settings)
    take_steps(learner, plan, 2)
    (batch,) = overlapped([plan.batch(2, [0])], GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = learner.step(2, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values["loss/target"].isfinite()


def test_overlapped_batches_arrive_whole_and_in_order(tiny):
    plan = SamplePlan(experiment("prn", tiny).config)
    batches = [plan.batch(step, [0]) for step in range(5)]
    for batch, moved in zip(batches, overlapped(batches, GPU), strict=True):
        assert np.array_equal(moved["source"].cpu(), batch["source"])


def test_deterministic_runs_repeat_bit_for_bit(tiny):
    settings = tiny | DINOV2 | {"train.deterministic": True, "train.precision": "auto"}
    try:
        first, second = (take_steps(*on_gpu("prn", settings), 2)[-1] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_everything_together_resumes_and_evaluates(tiny, tmp_path):
    presets, settings = EVERYTHING
    settings = tiny | settings | {"train.steps": 14, "train.checkpoint_every": 5}
    run = claimed(tmp_path, presets, settings | {"train.precision": "auto"})
    with pytest.raises(KeyboardInterrupt):
        Loop(run, GPU, failing_at(8)).train()
    Loop(run, GPU).train()
    assert api.evaluate(run.path, tiny["data.val"]).miou == pytest.approx(
        run.result().miou, abs=0.01
    )


def test_a_trial_is_measured_against_the_cards_memory(tiny):
    found = measure(experiment("prn", tiny), on_gpu=True, threads=1, seconds=0)
    assert 0 < found.peak_bytes < found.needed_bytes < found.available_bytes


@pytest.mark.parametrize("mode", [True, "graphs"])
def test_compiled_losses_are_eagers(mode, tiny):
    resolved = experiment("prn", tiny | {"train.precision": "auto"})
    with torch._inductor.config.patch(fallback_random=True):
        probes = (Probe(shortened(resolved, {"train.compile": m}), GPU) for m in (mode, False))
        assert difference(*(probe.first_losses(4) for probe in probes))[0] < TOLERANCE
