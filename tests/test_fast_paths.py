"""Each fast path against its plain form, and what a GPU needs of the step."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, claimed, failing_at, learner_and_plan, take_steps, train_here
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from raysegda.config.schema import TrainSettings
from raysegda.data import frames
from raysegda.data.dataset import Dataset
from raysegda.data.images import fit_image, fit_mask
from raysegda.data.masks import value_counts
from raysegda.models.encoders.mit import MitEncoder
from raysegda.models.heads import ContextFusion
from raysegda.models.layers import blocks, dilated_depthwise, resize, resize_by_products
from raysegda.runtime.capacity import divide
from raysegda.storage import cache
from raysegda.train.loop import Loop


@pytest.mark.parametrize("seed", range(8))
def test_folded_depthwise_convolution_is_the_dilated_one(seed):
    count, channels, height, width, dilation = (
        np.random.default_rng(seed).integers(1, 20, 5).tolist()
    )
    maps = torch.randn(count, channels, height, width, requires_grad=True)
    weight = torch.randn(channels, 1, 3, 3, requires_grad=True)
    plain = F.conv2d(maps, weight, padding=dilation, dilation=dilation, groups=channels)
    fast, seeds = dilated_depthwise(maps, weight, dilation), torch.randn_like(plain)
    gradients = [torch.autograd.grad(output, (maps, weight), seeds) for output in (fast, plain)]
    assert_close((fast, gradients[0]), (plain, gradients[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_resizing_by_products_is_bilinear(seed):
    *shape, height, width = np.random.default_rng(seed).integers(1, 20, 6).tolist()
    maps, corners = torch.randn(shape), seed % 2 == 0
    plain = F.interpolate(maps, (height, width), mode="bilinear", align_corners=corners)
    assert_close(resize_by_products(maps, (height, width), corners), plain)


def test_drop_path_drops_whole_branches_at_a_rising_rate_and_keeps_their_mean():
    encoder = MitEncoder(False, "mit_b0")
    factors = torch.stack(list(encoder._drop_path(torch.zeros(20_000, 3, 1, 1)))).flatten(1)
    assert_close((factors == 0).float().mean(1), torch.linspace(0, 0.1, 8), atol=0.01, rtol=0)
    assert_close(factors.mean(1), torch.ones(8), atol=0.01, rtol=0)
    tokens = torch.randn(2, 64, 32)
    kept = torch.tensor([[0.0, 1], [0, 1]]).view(2, 2, 1, 1)
    block = encoder.network.stages[0].blocks[0]
    assert_close(
        block(tokens, (8, 8), kept), torch.stack([tokens[0], block(tokens, (8, 8), None)[1]])
    )


@pytest.mark.parametrize(("training", "momentum"), [(True, 0.1), (True, None), (False, 0.1)])
def test_head_in_pieces_has_the_plain_outputs_gradients_and_statistics(training, momentum):
    torch.manual_seed(0)
    fast = ContextFusion([3, 4, 5, 6], 4).double().train(training)
    for module in fast.modules():
        module.momentum = momentum
    for parameter in fast.parameters():
        torch.nn.init.normal_(parameter)
    plain = deepcopy(fast)
    for branch, dilation in zip(plain.branches[1:], (6, 12, 18), strict=True):
        branch[0].conv.dilation = branch[0].conv.padding = dilation, dilation
    for _ in range(2):
        features = [torch.randn(2, 3 + i, 24 >> i, 32 >> i).double() for i in range(4)]
        pairs = zip(plain.project, features, strict=True)
        stacked = torch.cat(
            [resize(p(x.movedim(1, 3)).movedim(3, 1), (24, 32)) for p, x in pairs], 1
        )
        expected = plain.bottleneck(torch.cat([branch(stacked) for branch in plain.branches], 1))
        output = fast(features)
        assert_close(output, expected)
        (output.square().mean() + expected.square().mean()).backward()
    assert_close(fast.state_dict(), plain.state_dict())
    assert_close(*([p.grad for p in network.parameters()] for network in (fast, plain)))


@pytest.mark.parametrize("encoder", ["test_resnet", "mit_b0"])
def test_recomputing_activations_changes_no_weight_or_statistic(encoder, tiny):
    settings = tiny | {
        "model.encoder": encoder,
        "model.pretrained": False,
        "model.head": "daformer",
    }
    states, saved = [], []
    for recompute in (False, True):
        learner, plan = learner_and_plan("dacs", settings | {"train.recompute": recompute})
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, sizes=sizes: sizes.append(tensor.numel()) or tensor,
            lambda tensor: tensor,
        ):
            take_steps(learner, plan, 2)
        states.append(learner.state_dict())
        saved.append(sum(sizes))
    assert len(list(blocks(learner.student.encoder))) >= 4
    assert_close(*states, rtol=0, atol=0)
    assert saved[1] < 0.9 * saved[0]


def test_networks_compile_whole_and_give_the_same_losses(tiny, monkeypatch):
    settings = tiny | {"model.head": "daformer"}
    expected = take_steps(*learner_and_plan("daformer", settings), 1)
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile_(f, fullgraph=True, backend=backend)
    )
    assert_close(
        take_steps(*learner_and_plan("daformer", settings | {"train.compile": True}), 1), expected
    )
    assert len(graphs) >= 4


class NoLookAtValues(TorchDispatchMode):
    """Fails on what would make the host wait for a GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation == torch.ops.aten.index.Tensor:
            assert not any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in operation.tags, operation
        assert torch.Tag.data_dependent_output not in operation.tags, operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("presets", ["prn mic", "prn hrda", "dtst"])
def test_step_has_no_data_dependent_shape_and_never_reads_a_value(
    presets, tiny, from_source, monkeypatch
):
    apart = {"teacher.update": "interval", "tcr.keep": 0}
    settings = from_source | apart if presets == "dtst" else tiny | {"model.head": "daformer"}
    learner, plan = learner_and_plan(presets, settings)
    batch = plan.batch(2, [0])
    for name in ("numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, lambda self: pytest.fail("read a tensor"))
    with NoLookAtValues():
        values = learner.step(2, batch)
    assert values["loss/target"].isfinite()


def test_fp16_scales_its_losses_skips_an_overflow_and_resumes(tiny, tmp_path):
    settings = tiny | {"train.precision": "fp16", "optim.kind": "sgd", "data.val": None}
    learner, plan = learner_and_plan("source-only", settings)
    before = deepcopy(list(learner.parameters()))
    learner.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    take_steps(learner, plan, 1)
    assert_close(list(learner.parameters()), before, rtol=0, atol=0)
    assert learner.scaler.get_scale() == 2.0**39

    settings |= {"train.checkpoint_every": 2, "train.log_every": 1}
    run = claimed(tmp_path / "broken", "source-only", settings)
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(3)).train()
    Loop(run, CPU).train()
    assert run.result() == train_here(tmp_path / "whole", "source-only", settings).result()
    exact = train_here(tmp_path / "fp32", "source-only", settings | {"train.precision": "fp32"})
    losses = [r.records()[-1].metrics["loss/source"] for r in (run, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-2)
    speed = {f"speed/{name}" for name in ("steps_per_second", "data_wait_share", "peak_memory_gb")}
    assert speed <= exact.records()[-1].metrics.keys()


@pytest.mark.parametrize("shape", [(1, 1), (1, 7, 3), (9, 1), (33, 20, 3)])
def test_packed_frames_and_counted_runs_are_exact(shape):
    frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert np.array_equal(frames.unpack(frames.pack(frame)), frame)
    runs = frame.repeat(3, 1)
    assert np.array_equal(value_counts(runs), np.bincount(runs.ravel(), minlength=256))


def test_frame_cache_is_keyed_survives_damage_and_leaves_room(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path))
    datasets = [Dataset(tiny[key]) for key in ("data.source", "data.val")]

    def check():
        for dataset in datasets:
            for box in (None, (80, 40)):
                cached = frames.Frames(dataset, box)
                assert np.array_equal(cached.image(1), fit_image(dataset.image(1), box))
                assert np.array_equal(cached.label(1), fit_mask(dataset.label(1), box))
        return sorted(tmp_path.rglob("1.*"))

    monkeypatch.setattr(cache, "MIN_FREE_BYTES", 2**62)
    assert check() == []
    monkeypatch.setattr(cache, "MIN_FREE_BYTES", 0)
    files = check()
    assert len(files) == len(check()) == 8
    files[0].write_bytes(b"")
    files[1].write_bytes(files[1].read_bytes()[:-3] + b"bad")
    check()
    monkeypatch.setattr(datasets[0], "cell", None)
    assert frames.Frames(datasets[0], None).image(1).shape == (96, 128, 3)


@pytest.mark.parametrize(
    ("workers", "concurrent", "expected"),
    [(1, None, (2, 1)), (1, 6, (6, 0.3333)), (1, 3, (3, 0.5)), (2, 6, (1, 1))],
)
def test_trials_share_gpus_only_when_asked(workers, concurrent, expected):
    nodes = [{"CPU": 1}, {"CPU": 16, "GPU": 2}]
    slots = divide(nodes, TrainSettings(workers=workers), 12, concurrent)
    assert (slots.trials, slots.gpus) == expected
