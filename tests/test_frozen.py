"""The frozen encoder, its cache, the detail head, and every part on them."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    claimed,
    experiment,
    failing_at,
    history,
    learner_and_plan,
    take_steps,
    train_here,
)
from torch.testing import assert_close

from raysegda import api
from raysegda.data import arrays
from raysegda.data.dataset import Dataset
from raysegda.data.images import VOID
from raysegda.errors import InputError
from raysegda.models import detail
from raysegda.models.detail import local_contrast
from raysegda.models.layers import OneDnnLinear
from raysegda.models.losses import Criterion, class_weights
from raysegda.models.tokenised import Tokeniser
from raysegda.models.weights import read_tensors
from raysegda.parts.floor import MAX_BIAS
from raysegda.runs.summary import summary
from raysegda.train.loop import Loop

ALL_PARTS = {
    "teacher.update": "dtu",
    "teacher.max_interval": 11,
    "teacher.flip": True,
    "teacher.start": 0.25,
    "tcr.keep": 0.5,
    "tcr.interval": 4,
    "pseudo.negative_weight": 0.5,
    "strong_view.enabled": True,
    "data.source_images": 5,
    "data.target_images": 4,
    "train.steps": 16,
    "train.checkpoint_every": 2,
}


@pytest.fixture
def encoder_passes(monkeypatch, tmp_path):
    """With an empty cache: the size of each input that a frozen encoder is run on."""
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path / "cache"))
    arrays._held.clear()
    passes, forward = [], Tokeniser.forward
    monkeypatch.setattr(Tokeniser, "forward", lambda s, x: passes.append(x.shape) or forward(s, x))
    return passes


def test_each_frame_is_encoded_once_for_all_steps_seeds_and_methods(
    frozen, encoder_passes, tmp_path
):
    train_here(tmp_path / "first", "self-training", frozen)
    # 12 source, 8 target and 5 validation frames, and the label-free score's second views.
    assert len(encoder_passes) == 12 + 8 + 5 + 8
    arrays._held.clear()
    train_here(tmp_path / "second", "prn mic", frozen | {"seed": 1, "train.steps": 8})
    assert len(encoder_passes) == 33
    train_here(tmp_path / "third", "source-only", frozen | {"model.token_size": 8})
    assert len(encoder_passes) == 66


def test_other_weights_get_other_tokens(frozen, encoder_passes):
    tokens = []
    for seed in (0, 1):
        settings = frozen | {"model.pretrained": False, "seed": seed}
        learner, _ = learner_and_plan("source-only", settings)
        tokens.append(learner.context.tokens["source"].of_frame(0))
    assert not np.array_equal(*tokens)


def test_damaged_or_full_cache_costs_only_time(frozen, encoder_passes, tmp_path, monkeypatch):
    expected = train_here(tmp_path / "first", "self-training", frozen).result()
    entries = sorted((tmp_path / "cache").rglob("tokens-*/*/*"))
    arrays._held.clear()
    arrays._verified.clear()
    entries[0].write_bytes(entries[0].read_bytes()[:200])
    entries[1].write_bytes(entries[1].read_bytes()[:-20] + bytes(20))
    assert train_here(tmp_path / "damaged", "self-training", frozen).result() == expected
    assert len(encoder_passes) == 33 + 2
    arrays._held.clear()
    monkeypatch.setenv("RAYSEGDA_CACHE", str(tmp_path / "none"))
    monkeypatch.setenv("RAYSEGDA_CACHE_GB", "0")
    assert train_here(tmp_path / "full", "self-training", frozen).result() == expected
    assert not list((tmp_path / "none").rglob("tokens-*"))


@pytest.mark.parametrize("token_size", [16, 20, 48])
def test_crop_tokens_lie_under_the_crops_pixels(frozen, token_size):
    learner, plan = learner_and_plan("source-only", frozen | {"model.token_size": token_size})
    picks = plan.batch(0, range(3))["source_pick"]
    tokens = learner.context.crop_tokens("source", picks)
    assert set(picks[:, 3]) == {0, 1}
    for own, (row, top, left, flip) in zip(tokens, picks, strict=True):
        whole = torch.tensor(learner.context.tokens["source"].of_frame(row)).float().movedim(2, 0)
        centres = (torch.arange(own.shape[1]) + 0.5) * 64 / own.shape[1]
        x, y = (left + (64 - centres if flip else centres)) / 128, (top + centres) / 96
        grid = 2 * torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None].float() - 1
        expected = F.grid_sample(whole[None], grid, padding_mode="border", align_corners=False)
        assert_close(own, expected[0], atol=1e-4, rtol=0)


def test_classmix_and_mic_change_the_tokens_with_the_pixels(frozen, monkeypatch):
    learner, plan = learner_and_plan("mic", frozen | {"teacher.start": 0, "mix.token_dropout": 0})
    views, passing = {}, learner._student_pass
    monkeypatch.setattr(
        learner, "_student_pass", lambda g, v, c: passing(g, views.setdefault(v.name, v), c)
    )
    take_steps(learner, plan, 1)
    group = learner.last_group
    share = F.avg_pool2d(group.pasted[:, None].float(), 16)
    assert 0 < share.mean() < 1
    mixed = share * group.source.tokens + (1 - share) * group.target_tokens
    assert_close(views["target"].tokens, mixed)
    hidden = (views["masked"].images == learner.student.mean).all(1, True)[..., ::16, ::16]
    assert_close(views["masked"].tokens, group.target_tokens * ~hidden)


@pytest.mark.parametrize("break_at", [3, 5, pytest.param(15, marks=pytest.mark.slow)])
def test_all_parts_run_on_it_and_resume_exactly(frozen, tmp_path, break_at):
    whole = train_here(tmp_path / "a", "prn mic", frozen | ALL_PARTS)
    logged = {key for record in whole.records() for key in record.metrics}
    assert {"loss/masked", "loss/negative", "loss/prn_target_ce", "loss/contrast_target"} <= logged
    assert {"dtu/gain_rate", "tcr/rate/car", "pseudo/bias/car"} <= logged
    run = claimed(tmp_path / "b", "prn mic", frozen | ALL_PARTS)
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(break_at)).train()
    Loop(run, CPU).train()
    assert (run.result(), history(run)) == (whole.result(), history(whole))


def test_encoder_is_shared_stays_out_of_checkpoints_and_ships_with_the_model(frozen, tmp_path):
    learner, _ = learner_and_plan("self-training", frozen)
    assert learner.context.teacher().encoder is learner.student.encoder
    run = train_here(tmp_path, "self-training", frozen)
    assert not [key for key in read_tensors(run.checkpoint_at(4)) if ".encoder." in key]
    stored = read_tensors(run.model)
    for key, value in learner.student.encoder.state_dict().items():
        assert torch.equal(stored[f"encoder.{key}"], value)
    assert api.evaluate(run.path, frozen["data.val"]).iou == run.result().iou


def test_until_self_training_begins_a_run_is_its_baseline(frozen):
    states = []
    for presets in ("source-only", "self-training"):
        learner, plan = learner_and_plan(presets, frozen | {"teacher.start": 0.5})
        take_steps(learner, plan, 2)
        states.append(learner.student.state_dict())
    assert_close(*states, rtol=0, atol=0)


def test_parts_that_cannot_act_on_it_say_so(frozen, tiny):
    said = "\n".join(summary(experiment("prn", frozen | {"dsu.probability": 0.5})))
    assert "frozen encoder: fourier.enabled, dsu.probability, feature_distance.weight" in said
    assert "frozen" not in "\n".join(summary(experiment("prn", tiny)))
    with pytest.raises(InputError, match="HRDA trains its encoder"):
        experiment("prn hrda", frozen)
    with pytest.raises(InputError, match=r"needs model\.head=detail"):
        experiment("prn", frozen | {"model.head": "mlp"})


def test_source_free_run_is_scored_at_step_0_and_its_baseline_is_the_start(frozen, tmp_path):
    start = train_here(tmp_path / "start", "source-only", frozen | {"train.steps": 30})
    settings = {key: frozen[key] for key in ("data.target", "data.val", "train.precision")}
    settings |= {"model.init": start.path, "train.steps": 3}
    first = train_here(tmp_path / "dtst", "dtst", settings).records()[0]
    assert (first.step, first.metrics["val/miou"]) == (0, start.result().miou)
    assert "label_free/consistency" in first.metrics
    same = train_here(tmp_path / "same", "dtst unadapted", settings | {"train.steps": 1})
    assert same.result().weights_sha256 == start.result().weights_sha256


@pytest.mark.parametrize("tune", ["adapters", "late", "all"])
def test_tuning_moves_only_its_share_of_the_encoder(frozen, tmp_path, tune):
    settings = frozen | {"model.tune": tune, "model.encoder": "test_vit", "model.pretrained": False}
    before = learner_and_plan("source-only", settings | {"model.tune": "all"})[0].student
    run = train_here(tmp_path, "self-training", settings)
    after, prefix = read_tensors(run.model), "encoder."
    moved = {
        re.sub(r".*(?=blocks|patch_embed)", "", key)
        for key, value in before.state_dict().items()
        if key.startswith(prefix) and not torch.equal(value, after[key])
    }
    assert "blocks.5.attn.qkv.weight" in moved
    assert ("blocks.0.attn.qkv.weight" in moved) == (tune != "late")
    assert ("blocks.5.norm1.weight" in moved) == (tune != "adapters")
    assert ("patch_embed.proj.weight" in moved) == (tune == "all")
    assert api.evaluate(run.path, frozen["data.val"]).iou == run.result().iou


@pytest.mark.parametrize("push", [-MAX_BIAS, 3])
def test_floor_holds_a_class_that_the_teacher_drops_or_inflates(frozen, push):
    def share_of_people(floor):
        settings = {"teacher.start": 0.5, "train.steps": 300, "pseudo.floor": floor}
        settings |= {"data.target": frozen["data.source"], "teacher.momentum": 1}
        learner, plan = learner_and_plan("self-training", frozen | settings)
        take_steps(learner, plan, 150)
        learner.begin_phase(150)
        teacher, shares = learner.parts["teacher"], []
        teacher.follow = lambda momentum: None
        teacher.network.head.classifier.bias.data[6] += push
        for step in range(150, 250):
            shares.append(learner.step(step, plan.batch(step, [0]))["pseudo/share"][6])
        return float(torch.stack(shares[-30:]).mean())

    held, free = share_of_people(0.9), share_of_people(0)
    assert held > 1.5 * free if push < 0 else held < free / 1.5


@pytest.mark.parametrize("seed", range(3))
def test_dice_and_class_weights_are_the_naive_equations(seed):
    rng = torch.Generator().manual_seed(seed)
    logits, weights = torch.randn(2, 3, 5, 4, generator=rng), torch.rand(2, 5, 4, generator=rng)
    labels = torch.tensor([0, 1, 2, VOID])[torch.randint(4, (2, 5, 4), generator=rng)]
    by_class = class_weights(torch.tensor([900, 90, 10]), 0.5)
    shares = np.array([0.9, 0.09, 0.01])
    assert by_class.numpy() == pytest.approx(
        (shares + 1e-3) ** -0.5 / (shares @ (shares + 1e-3) ** -0.5)
    )
    each = F.cross_entropy(logits, labels, by_class, ignore_index=VOID, reduction="none")
    counted, dice = weights * (labels != VOID), []
    for index, p in enumerate(logits.softmax(1).unbind(1)):
        truth = labels == index
        dice.append((2 * (counted * p * truth).sum() + 1) / ((counted * (p + truth)).sum() + 1))
    expected = (each * weights).mean() + 0.7 * counted.mean() * (1 - torch.stack(dice).mean())
    assert_close(Criterion(False, by_class, 0.7)(logits, labels, weights), expected)


def test_local_contrast_does_not_see_a_colour_cast_or_exposure():
    images = torch.rand(2, 3, 48, 64, generator=torch.Generator().manual_seed(0))
    cast = torch.tensor([0.2, -0.1, 0.0]).view(3, 1, 1)
    assert_close(local_contrast(0.8 * images + cast), local_contrast(images), atol=0.03, rtol=0)


def test_onednn_product_is_the_plain_one():
    layer, inputs = OneDnnLinear(12, 7).requires_grad_(False), torch.randn(2, 5, 12)
    assert_close(layer(inputs), F.linear(inputs, layer.weight, layer.bias))


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (97, 61)])
def test_it_segments_any_size(frozen, tmp_path_factory, size):
    model = learner_and_plan("source-only", frozen)[0].model()
    assert model.segment(np.zeros((*size, 3), np.uint8)).shape == size


def test_it_learns_the_day_scenes(frozen, tmp_path):
    settings = {"train.steps": 200, "model.width": 64, "data.val": frozen["data.source"]}
    run = train_here(tmp_path, "source-only", frozen | settings)
    assert run.result().miou > 70
    assert run.experiment().seen_val == len(Dataset(frozen["data.source"]))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_frame_gives_the_same_logits_in_bands(monkeypatch, stride):
    torch.manual_seed(0)
    head = detail.DetailHead(6, 16, 3, stride).eval()
    torch.nn.init.normal_(head.correction.weight)
    inputs = [torch.randn(1, 6, 40, 3)], torch.rand(1, 3, 641, 50)
    whole = head(*inputs).logits
    monkeypatch.setattr(detail, "BAND_PIXELS", 1)
    assert_close(head(*inputs).logits, whole, atol=1e-4, rtol=1e-4)
