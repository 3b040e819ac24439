"""These skip without a GPU. They need neither Ray nor MLflow."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
import torch._inductor.config
import torch.nn.functional as F
from helpers import EVERYTHING, claimed, experiment, failing_at, take_steps
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

from raysegda import api
from raysegda.data.plan import SamplePlan
from raysegda.models.devices import gpu_problem
from raysegda.models.encoders.mit import MitEncoder
from raysegda.models.precision import autocast
from raysegda.models.trained import TrainedModel
from raysegda.train.agreement import TOLERANCE, against_cpu, difference
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop
from raysegda.train.measuring import measure
from raysegda.train.probe import Probe, shortened
from raysegda.train.transfer import overlapped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)
REPEATABLE = {"train.deterministic": True, "teacher.start": 0, "optim.warmup": 0.25}
RANDOM = {"model.pretrained": False, "feature_distance.weight": 0, "train.precision": "auto"}
MIT = RANDOM | {"model.encoder": "mit_b0", "model.head": "daformer"}
DINOV2 = RANDOM | {"model.encoder": "dinov2_small", "model.head": "mlp"}
FROZEN = DINOV2 | {"model.head": "detail", "model.tune": "none", "model.token_size": 16}
DEEPLAB = RANDOM | {"model.head": "deeplabv2", "teacher.update": "dtu", "model.frozen_norm": True}
CASES = {
    "mit": ("prn mic", MIT | {"train.groups": 2}),
    "fp16": ("prn", MIT | {"train.precision": "fp16"}),
    "fp32": ("prn", MIT | {"train.precision": "fp32"}),
    "hrda": ("prn hrda", MIT),
    "dinov2": ("prn", DINOV2),
    "vfm": ("vfm", DINOV2 | {"feature_loss.encoder": "dinov2_small", "train.groups": 1}),
    "frozen": ("prn mic", FROZEN),
    "adapters": ("self-training", FROZEN | {"model.tune": "adapters"}),
    "late": ("self-training", FROZEN | {"model.tune": "late", "model.detail_stride": 1}),
    "resnet": ("self-training", DEEPLAB | {"model.encoder": "resnet18"}),
    "vgg": ("self-training", DEEPLAB | {"model.encoder": "vgg16_deeplab"}),
    "convnext": ("prn", RANDOM | {"model.encoder": "convnext_atto", "model.head": "mlp"}),
}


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


@pytest.mark.parametrize(("presets", "model"), [("prn mic", FROZEN), ("prn mic hrda", MIT)])
def test_step_never_waits_for_the_gpu(presets, model, tiny):
    settings = tiny | model | {"teacher.start": 0}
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


def repeatable_steps(presets, settings, steps=4):
    """The last step's losses and gradients, and all that was learned."""
    try:
        learner, plan = on_gpu(presets, settings | REPEATABLE)
        learner.begin_phase(0)
        *_, values = (learner.step(n, plan.batch(n, learner.groups)) for n in range(steps))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(value.isfinite().all() for value in values.values())
    gradients = {name: p.grad for name, p in learner.named_parameters() if p.grad is not None}
    return learner.acceleration.replays, (values, gradients, learner.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_graphs_give_eagers_weights(case, tiny, tmp_path):
    presets, settings = CASES[case]
    if case == "mit":
        file = tmp_path / "mit.safetensors"
        save_file(MitEncoder(False, "mit_b0").network.state_dict(), file)
        settings = settings | {"model.pretrained": str(file), "feature_distance.weight": 0.005}
    # These add two passes' gradients in another order, and later steps magnify the rounding.
    exact = case not in ("hrda", "vfm")
    (replayed, found), (_, expected) = (
        repeatable_steps(presets, tiny | settings | {"train.graphs": on}, 4 if exact else 1)
        for on in (True, False)
    )
    assert replayed
    assert_close(found, expected, **({"rtol": 0, "atol": 0} if exact else {}))


def test_queries_in_shares_have_the_whole_attentions_gradients():
    layer, found = MitEncoder(False, "mit_b0").network.stages[1].blocks[0].attn, []
    tokens, seeds = torch.randn(2, 2, 64 * 96, 64)
    for device in ("cpu", GPU):
        with autocast(torch.device(device), torch.float32):
            output = layer.to(device)(tokens.to(device), (64, 96))
            gradients = torch.autograd.grad(output, [*layer.parameters()], seeds.to(device))
        found.append((output, gradients))
    assert_close(*found, check_device=False, rtol=1e-3, atol=1e-3)


def test_recomputing_gives_the_same_weights(tiny):
    found = [repeatable_steps("prn", tiny | MIT | {"train.recompute": on}) for on in (True, False)]
    assert_close(found[0][1], found[1][1], rtol=0, atol=0)


@pytest.mark.parametrize("model", [MIT, FROZEN], ids=["mit", "frozen"])
def test_further_bands_are_learned_from(model, tiny, tmp_path):
    """Only the fourth of five bands shows the second class."""
    rng = np.random.default_rng(0)
    for name in ("images", "labels"):
        (tmp_path / "raw" / name).mkdir(parents=True)
    for number in range(6):
        mask = np.kron(rng.integers(2, size=(6, 4)), np.ones((16, 16))).astype(np.uint8)
        pixels = rng.normal(2000, 200, (96, 64, 5)) - 1e3 * mask[..., None] * (np.arange(5) == 3)
        file = tmp_path / f"raw/images/{number}.tif"
        # A page for each row, which is read without GDAL.
        tifffile.imwrite(file, pixels.astype(np.uint16), photometric="minisblack")
        Image.fromarray(mask).save(tmp_path / f"raw/labels/{number}.png")
    (tmp_path / "raw/classes.txt").write_text("land\nwater\n")
    fields = api.prepare("folder", tmp_path / "raw", tmp_path / "fields")[""].location
    settings = {"data.source": fields, "data.target": fields, "data.val": None, "optim.lr": 1e-3}
    settings |= {"train.steps": 80, "train.precision": "auto"}
    run = claimed(tmp_path / "run", "self-training", tiny | model | settings)
    Loop(run, GPU).train()
    assert api.evaluate(run.path, fields).miou > 80


@pytest.mark.parametrize("case", ["mit", "hrda", "frozen"])
def test_graphs_predict_eagers_masks(case, tiny, tmp_path):
    presets, settings = CASES[case]
    learner, plan = on_gpu(presets, tiny | settings | {"train.precision": "auto"})
    learner.model().save(tmp_path / "model.safetensors")
    model = TrainedModel.load(tmp_path / "model.safetensors")
    frames = [plan.target_frame(row)[: 64 + 32 * (row % 2)] for row in range(8)]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(model.probabilities, frames))
    assert len(model.replayed._recordings) >= 1
    assert_close(found, list(map(replace(model, replayed=None).probabilities, frames)))


def test_everything_together_resumes_and_evaluates(tiny, tmp_path):
    presets, settings = EVERYTHING
    settings = tiny | MIT | settings | {"train.steps": 14, "train.checkpoint_every": 5}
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


@pytest.mark.parametrize("case", ["mit", "frozen"])
def test_compiled_losses_are_eagers(case, tiny):
    resolved = experiment("prn", tiny | CASES[case][1])
    with torch._inductor.config.patch(fallback_random=True):
        probes = (Probe(shortened(resolved, {"train.compile": m}), GPU) for m in (True, False))
        assert difference(*(probe.first_losses(4) for probe in probes))[0] < TOLERANCE
