"""The PRN paper's equations, each against the same thing written with loops."""

import colorsys
import math
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import learner_and_plan, take_steps
from scipy import ndimage
from torch.testing import assert_close

from raysegda.models.heads import MlpFusion
from raysegda.models.losses import Criterion
from raysegda.parts.classmix import class_mask
from raysegda.parts.colour import gaussian_blur, rotate_hue, scale_saturation
from raysegda.parts.contrast import contrastive_loss, sample_pixels
from raysegda.parts.feature_distance import thing_cells
from raysegda.parts.fourier import swap_amplitude
from raysegda.train.optimiser import learning_rate

seeds = pytest.mark.parametrize("seed", range(4))


def upsample(maps, size):
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def naive_cross_entropy(logits, labels, weights):
    probabilities = upsample(logits.detach(), labels.shape[-2:]).double().softmax(1).numpy()
    labels, weights = labels.numpy(), weights.numpy()
    total = sum(
        -float(weights[n, y, x]) * math.log(probabilities[n, labels[n, y, x], y, x])
        for n, y, x in np.ndindex(labels.shape)
        if labels[n, y, x] != 255
    )
    return total / labels.size


def naive_bce(logits, truth):
    p, truth = logits.detach().double().sigmoid(), truth.double()
    return float(-(truth * p.log() + (1 - truth) * (1 - p).log()).mean())


def naive_swap(content, style, band):
    """Eq. 7 and 8 on one C×H×W array, with the spectrum centred."""
    own, other = (np.fft.fftshift(np.fft.fft2(x.numpy()), (1, 2)) for x in (content, style))
    _, height, width = own.shape
    mask = np.zeros((height, width))
    for y, x in np.ndindex(height, width):
        mask[y, x] = abs(y - height // 2) <= band * height and abs(x - width // 2) <= band * width
    mixed = (mask * abs(other) + (1 - mask) * abs(own)) * np.exp(1j * np.angle(own))
    return torch.from_numpy(np.fft.ifft2(np.fft.ifftshift(mixed, (1, 2))).real).float()


@seeds
def test_eq_1_and_4_cross_entropy_is_a_mean_over_all_pixels(seed):
    torch.manual_seed(seed)
    logits, weights = torch.randn(2, 5, 3, 4), torch.rand(2, 9, 12)
    labels = torch.randint(6, (2, 9, 12))
    labels[labels == 5] = 255
    expected = naive_cross_entropy(logits, labels, weights)
    assert float(Criterion()(logits, labels, weights)) == pytest.approx(expected, rel=1e-5)


def test_eq_2_teacher_is_the_moving_average(tiny):
    learner, plan = learner_and_plan("dacs", tiny | {"teacher.momentum": 0.7})
    expected = [p.detach().clone() for p in learner.student.parameters()]
    for step, beta in enumerate([1 / 2, 2 / 3, 0.7, 0.7]):
        learner.step(step, plan.batch(step, [0]))
        students = learner.student.parameters()
        expected = [beta * t + (1 - beta) * s for t, s in zip(expected, students, strict=True)]
    assert_close(list(learner.parts["teacher"].network.parameters()), expected)


def test_eq_3_and_5_pseudo_labels_and_their_weight(tiny):
    learner, plan = learner_and_plan("dacs", tiny | {"pseudo.threshold": 0.15})
    learner.step(0, plan.batch(0, [0]))
    group = learner.last_group
    probabilities = upsample(group.teacher_output.logits, (64, 64)).softmax(1)
    quality = (probabilities.amax(1) > 0.15).float().mean()
    assert 0 < quality < 1
    assert torch.equal(group.pseudo.labels, probabilities.argmax(1))
    assert_close(group.pseudo.weights, quality.expand(2, 64, 64))


@pytest.mark.parametrize("size", [(16, 16), (15, 22), (12, 9)])
@pytest.mark.parametrize("band", [0, 0.05, 0.2, 0.37])
def test_eq_7_8_and_11_amplitude_swap(size, band):
    torch.manual_seed(0)
    content, style = torch.randn(2, 3, *size), 2 * torch.randn(2, 3, *size) + 1
    expected = torch.stack([naive_swap(c, s, band) for c, s in zip(content, style, strict=True)])
    assert_close(swap_amplitude(content, style, band), expected, atol=1e-5, rtol=1e-5)


def test_fourier_adaptation_gives_the_source_the_targets_mean_colour(tiny):
    learner, plan = learner_and_plan("prn", tiny)
    learner.step(0, plan.batch(0, [0]))
    group = learner.last_group
    assert_close(group.source.images.mean((2, 3)), group.target.mean((2, 3)))


@pytest.mark.parametrize("noise_mask", [True, False])
@pytest.mark.parametrize("step", [0, 3], ids=["warm-up", "later"])
def test_eq_6_and_9_to_15_prn_labels_and_losses(tiny, step, noise_mask):
    settings = {
        "data.batch": 1,
        "prn.band": 0.2,
        "prn.threshold": 0.3,
        "pseudo.threshold": 0.35,
        "prn.source_weight": 7,
        "prn.target_weight": 0.5,
        "prn.noise_mask": noise_mask,
    }
    learner, plan = learner_and_plan("prn", tiny | settings)
    decoder, passes = learner.parts["prn"].decoder, []
    torch.nn.init.normal_(decoder.classifier.weight, std=0.3)
    decoder.register_forward_hook(lambda _, given, made: passes.append((given[1], *made)))
    losses = learner.step(step, plan.batch(step, [0]))
    group = learner.last_group
    source, target = group.source_output.logits, group.teacher_output.logits
    (clean_input, refined, noise), from_source, from_target = passes

    assert torch.equal(clean_input, target)
    assert_close(from_source[0][0], naive_swap(source[0], target[0], 0.2))  # Eq. 7
    assert_close(from_target[0][0], naive_swap(target[0], source[0], 0.2))  # Eq. 11
    trusted = refined.softmax(1).amax(1) > 0.3
    if step and noise_mask:
        trusted &= noise[:, 0].sigmoid() <= 0.5
    assert 0 < trusted.float().mean() < 1
    labels = group.source.labels
    expected = {
        "source_ce": 7 * naive_cross_entropy(from_source[1], labels, torch.ones_like(labels)),
        "target_ce": 0.5 * naive_cross_entropy(from_target[1], refined.argmax(1), trusted),
    }
    if noise_mask:
        flipped = from_source[0].argmax(1) != source.argmax(1)
        expected["source_bce"] = 7 * naive_bce(from_source[2][:, 0], flipped)
        flipped = from_target[0].argmax(1) != target.argmax(1)
        expected["target_bce"] = 0.5 * naive_bce(from_target[2][:, 0], flipped)
    found = {k.removeprefix("loss/prn_"): float(v) for k, v in losses.items() if "loss/prn" in k}
    assert found == pytest.approx(expected, rel=1e-4)

    if step == 0:
        assert group.noisy is None
        assert torch.equal(group.pseudo.labels, upsample(target, (64, 64)).argmax(1))
        return
    refined = upsample(refined, (64, 64))
    assert torch.equal(group.pseudo.labels, refined.argmax(1))
    reliable = refined.softmax(1).amax(1) > 0.35
    if noise_mask:
        reliable = upsample(noise, (64, 64))[:, 0].sigmoid() <= 0.5
    assert_close(group.pseudo.weights, reliable.float().mean().expand(1, 64, 64))  # Eq. 6


def test_prn_plus_learns_the_sources_mistakes_and_discounts_the_targets(tiny):
    learner, plan = learner_and_plan("prn-plus", tiny | {"pseudo.threshold": 0})
    decoder, passes = learner.parts["prn"].decoder, []
    torch.nn.init.normal_(decoder.output.weight, std=3)
    decoder.register_forward_hook(lambda _, given, made: passes.append(made))
    losses = learner.step(0, plan.batch(0, [0]))
    group, (on_target, (correction, noise)) = learner.last_group, passes

    source, labels = group.source_output.logits, group.source.labels[:, 2::4, 2::4]
    expected = naive_cross_entropy(source + correction, labels, torch.ones_like(labels))
    assert float(losses["loss/prn_source_ce"]) == pytest.approx(expected, rel=1e-4)
    expected = naive_bce(noise[:, 0], source.argmax(1) != labels)
    assert float(losses["loss/prn_source_bce"]) == pytest.approx(expected, rel=1e-4)

    correction, noise = (upsample(maps, (64, 64)) for maps in on_target)
    refined = upsample(group.teacher_output.logits, (64, 64)) + correction
    assert torch.equal(group.pseudo.labels, refined.argmax(1))
    assert not torch.equal(group.pseudo.labels, group.teacher_labels)
    assert_close(group.pseudo.weights, 1 - noise[:, 0].sigmoid())


def test_dice_acts_on_true_labels_and_not_on_the_teachers(tiny):
    plain, with_dice = (
        take_steps(*learner_and_plan("dacs", tiny | {"loss.dice": dice, "pseudo.threshold": 0}), 1)[
            0
        ]
        for dice in (0, 1)
    )
    assert with_dice["loss/source"] > plain["loss/source"] + 0.5
    assert with_dice["loss/target"] == plain["loss/target"] > 0


def test_mixed_view_takes_source_pixels_where_chosen_or_noisy(tiny):
    learner, plan = learner_and_plan("prn", tiny | {"mix.jitter": 0, "mix.blur": 0})
    seen = []
    learner.student.register_forward_hook(lambda _, given, made: seen.append((given[0], made)))
    torch.nn.init.normal_(learner.parts["prn"].decoder.classifier.weight, std=0.3)
    losses = learner.step(3, plan.batch(3, [0]))
    group, (images, output) = learner.last_group, seen[1]
    priority = torch.from_numpy(group.rng("classmix").random((2, 256))).float()
    chosen = class_mask(group.source.labels, priority)
    assert (group.noisy & ~chosen).any()
    pasted, donors = chosen | group.noisy, group.rng("prn donors").integers(2, size=2).tolist()
    assert donors != [0, 1]
    source = group.source
    expected = torch.where(group.noisy[:, None], source.images[donors], group.target)
    assert_close(images, torch.where(chosen[:, None], source.images, expected))
    labels = torch.where(group.noisy, source.labels[donors], group.pseudo.labels)
    labels = torch.where(chosen, source.labels, labels)
    weights = torch.where(pasted, 1, group.pseudo.weights)
    expected = naive_cross_entropy(output.logits, labels, weights)
    assert float(losses["loss/target"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("replaced", [True, False])
def test_contrast_skips_only_the_noisy_pixels_that_keep_their_guess(tiny, replaced):
    learner, plan = learner_and_plan("prn", tiny | {"prn.replace_noisy": replaced})
    torch.nn.init.normal_(learner.parts["prn"].decoder.classifier.weight, std=0.3)
    learner.step(3, plan.batch(3, [0]))
    group = learner.last_group
    skipped = learner.parts["contrast"]._target_labels(group, group.pseudo) == 255
    assert (group.noisy & group.pasted).any() and bool(skipped.any()) != replaced
    assert torch.equal(skipped, group.noisy & ~group.pasted)


@seeds
def test_eq_14_contrast(seed):
    torch.manual_seed(seed)
    features, labels, real = torch.randn(24, 6), torch.randint(7, (24,)), torch.rand(24) < 0.8

    def s(a, b):
        return math.exp(F.cosine_similarity(features[a], features[b], 0) / 0.1)

    anchors, per_anchor = [a for a in range(24) if real[a]], []
    for a in anchors:
        negatives = sum(s(a, n) for n in anchors if labels[n] != labels[a])
        positives = [s(a, p) for p in anchors if labels[p] == labels[a] and p != a]
        if positives:
            per_anchor.append(np.mean([-math.log(p / (p + negatives)) for p in positives]))
    found = contrastive_loss(features, labels, real, 0.1)
    assert float(found) == pytest.approx(np.mean(per_anchor), rel=1e-4)


@pytest.mark.parametrize("real", [True, False])
def test_contrast_without_negatives_or_pixels_is_zero_with_a_finite_gradient(real):
    features = torch.randn(8, 4, requires_grad=True)
    loss = contrastive_loss(features, torch.zeros(8), torch.full((8,), real), 0.1)
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-12)
    assert features.grad.abs().max() < 1e-12


@seeds
def test_contrast_samples_equal_quotas_half_of_them_misclassified(seed):
    torch.manual_seed(seed)
    shares = torch.tensor([0.5, 0.3, 0.03, 0.002, 0.168])
    labels = torch.multinomial(shares, 2 * 32 * 32, replacement=True).view(2, 32, 32)
    wrong = torch.rand(2, 32, 32) < torch.tensor([0.02, 0.97, 0.5, 0.5, 0.5])[labels]
    labels[labels == 4] = 255
    index, real = sample_pixels(labels, wrong, torch.rand(2, 32, 32), 4, 256)
    picked = torch.zeros(2 * 32 * 32, dtype=torch.bool).index_fill(0, index[real], True)
    picked = picked.view(2, 32, 32)

    pairs = [(n, c) for n, c in product(range(2), range(4)) if (labels[n] == c).sum() > 6.25]
    quota, total = 256 // len(pairs), 0
    for n, c in pairs:
        hard, easy = (labels[n] == c) & wrong[n], (labels[n] == c) & ~wrong[n]
        want_hard = min(int(hard.sum()), max(quota // 2, quota - int(easy.sum())))
        want_easy = min(int(easy.sum()), quota - want_hard)
        assert ((picked[n] & hard).sum(), (picked[n] & easy).sum()) == (want_hard, want_easy)
        total += want_hard + want_easy
    assert real.sum() == picked.sum() == total


@seeds
def test_classmix_takes_half_of_the_values_in_the_whole_group(seed):
    torch.manual_seed(seed)
    labels = torch.stack([torch.randint(3, (8, 8)), torch.randint(2, 4 + seed, (8, 8))])
    labels[0, 0, 0] = 255
    priority, values = torch.rand(2, 256), labels.unique().tolist()
    for image, order, mask in zip(labels, priority, class_mask(labels, priority), strict=True):
        chosen = sorted(values, key=order.__getitem__)[: math.ceil(len(values) / 2)]
        assert torch.equal(mask, torch.isin(image, torch.tensor(chosen)))


def test_feature_distance(tiny):
    settings = {"feature_distance.classes": ["road", "sky"], "feature_distance.weight": 0.5}
    learner, plan = learner_and_plan("daformer", tiny | settings | {"data.crop": 96})
    losses = learner.step(0, plan.batch(0, [0]))
    group = learner.last_group
    inputs = learner.student.encoder_input(group.source.images)
    gap = (
        group.source_output.features[-1]
        - learner.parts["feature_distance"].fixed_networks()[0](inputs)[-1]
    )
    distances = []
    for n, y, x in np.ndindex(2, 3, 3):
        block = group.source.labels[n, 32 * y : 32 * y + 32, 32 * x : 32 * x + 32]
        if any((block == c).float().mean() >= 0.75 for c in (0, 4)):
            distances.append(float(gap[n, :, y, x].square().sum().sqrt()))
    assert 0 < len(distances) < 18
    assert float(losses["loss/feature_distance"]) == pytest.approx(0.5 * np.mean(distances), 1e-4)


def test_two_thing_classes_do_not_add_up_to_a_thing_cell():
    labels = torch.tensor([[[1, 1, 1, 1], [2, 2, 1, 255]]])
    assert thing_cells(labels, torch.tensor([1, 2]), torch.Size([1, 2])).tolist() == [[[0, 1]]]


@seeds
def test_saturation_and_hue_match_colorsys(seed):
    torch.manual_seed(seed)
    images, amount = torch.rand(2, 3, 4, 4), torch.rand(2, 1, 1, 1) - 0.5
    images[0, :, 0, 0], images[0, :, 0, 1] = 0, 0.5
    saturated, rotated = scale_saturation(images, 1 + amount), rotate_hue(images, amount)
    for n, y, x in np.ndindex(2, 4, 4):
        (h, s, v), a = colorsys.rgb_to_hsv(*images[n, :, y, x].tolist()), float(amount[n])
        expected = colorsys.hsv_to_rgb(h, min(1, s * (1 + a)), v)
        assert saturated[n, :, y, x].tolist() == pytest.approx(expected, abs=1e-5)
        expected = colorsys.hsv_to_rgb((h + a) % 1, s, v)
        assert rotated[n, :, y, x].tolist() == pytest.approx(expected, abs=1e-5)


def test_eleven_tap_blur_matches_scipys_51_taps():
    images, sigma = torch.rand(2, 3, 40, 33), torch.tensor([0.4, 1.15])
    expected = [
        ndimage.gaussian_filter(image, float(s), mode="mirror", radius=25, axes=(1, 2))
        for image, s in zip(images.numpy(), sigma, strict=True)
    ]
    found = gaussian_blur(images, sigma.view(2, 1, 1, 1), 5)
    assert_close(found, torch.from_numpy(np.stack(expected)), atol=1e-5, rtol=0)


def test_folded_mlp_fusion_equals_project_resize_concatenate():
    torch.manual_seed(0)
    fusion = MlpFusion([3, 5, 7], 4)
    features = [torch.randn(2, c, side, side + 1) for c, side in [(3, 12), (5, 6), (7, 3)]]
    projected = [
        upsample(project(maps.movedim(1, -1)).movedim(-1, 1), (12, 13))
        for project, maps in zip(fusion.project, features, strict=True)
    ]
    plain, folded = fusion.fuse(torch.cat(projected, 1)), fusion(features)
    assert_close(folded, plain)
    gradients = [
        torch.autograd.grad(y.square().mean(), fusion.parameters()) for y in (folded, plain)
    ]
    assert_close(*gradients)


def test_schedule_is_daformers(tiny):
    learner, _ = learner_and_plan("prn", tiny | {"train.steps": 40_000})
    for t in (0, 1, 750, 1499, 1500, 39_999):
        warm = 1 - (1 - t / 1500) * (1 - 1e-6) if t < 1500 else 1
        assert learning_rate(learner.config, t) == pytest.approx(6e-5 * (1 - t / 40_000) * warm)
