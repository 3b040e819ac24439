"""DT-ST's parts, each against the same thing written naively."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as reference
from helpers import learner_and_plan, take_steps, train_here
from torch.testing import assert_close

from raysegda import api
from raysegda.data.metrics import class_iou, confusion_matrix
from raysegda.models.layers import as_images
from raysegda.models.weights import weights_sha256
from raysegda.parts import strong_view, tcr
from raysegda.parts.colour import blend_jitter
from raysegda.parts.dsu import perturb_statistics
from raysegda.parts.dtu import DynamicTeacher, certainty, neighbourhood_density
from raysegda.parts.tcr.layout import scatter_objects
from raysegda.parts.tcr.ranking import balanced_weights, choose_donors
from raysegda.train.optimiser import learning_rate


def test_scores_thresholds_and_negative_labels(from_source):
    learner, plan = learner_and_plan("dtst", from_source | {"strong_view.scale": 1})
    outputs, scores = [], None
    learner.student.register_forward_hook(lambda *call: outputs.append(call[2].logits.detach()))
    learner.begin_phase(0)
    for step in range(3):
        losses = learner.step(step, plan.batch(step, [0]))
        group = learner.last_group
        now = group.probabilities.mean((0, 2, 3))
        scores = now if scores is None else 0.9 * scores + 0.1 * now
    assert_close(learner.parts["class_scores"].scores, scores)

    confidence, predicted = group.probabilities.max(1)
    expected = torch.full_like(predicted, 255)
    for n, k in np.ndindex(2, 7):
        if (mine := predicted[n] == k).any():
            limit = 0.8 * confidence[n][mine].max() * (1 - math.exp(-scores[k] / 0.001))
            expected[n][mine & (confidence[n] > max(0.2, limit))] = k
    assert 0 < (expected == 255).float().mean() < 1
    assert torch.equal(group.pseudo.labels, expected)

    assert group.pasted.any()
    logits = F.interpolate(outputs[-1], (64, 64), mode="bilinear")
    unlikely = logits[(group.probabilities <= 1 / 7) & ~group.pasted[:, None]]
    assert_close(losses["loss/negative"], 0.5 * unlikely.exp().log1p().mean())


@pytest.mark.parametrize("corners", [False, True])
def test_teacher_logits_get_the_students_scale_crop_and_flip(from_source, corners):
    settings = {"strong_view.scale": [0.5, 2], "model.align_corners": corners, "data.batch": 8}
    learner, plan = learner_and_plan("dtst", from_source | settings)
    take_steps(learner, plan, 1)
    group = learner.last_group
    assert group.target.shape[-2:] == (96, 128)
    # Logits that are their own coordinates, upsampled first as the reference does.
    ramp = torch.stack(torch.meshgrid(torch.arange(24.0), torch.arange(32.0), indexing="ij"))
    upsampled = F.interpolate(ramp[None], (96, 128), mode="bilinear", align_corners=corners)
    expected = F.grid_sample(
        upsampled.expand(8, -1, -1, -1), group.grid, "bilinear", "border", False
    )
    # Interpolating once, not twice, differs by up to 1/16 of a step at the very edge.
    assert_close(group.to_crop(ramp.expand(8, -1, -1, -1)), expected, atol=1 / 16, rtol=0)
    pixels_per_step = (group.grid[:, 0, 1, 0] - group.grid[:, 0, 0, 0]) * 128 / 2
    assert_close(
        pixels_per_step.abs(),
        (group.grid[:, 1, 0, 1] - group.grid[:, 0, 0, 1]) * 96 / 2,
        atol=1e-4,
        rtol=0,
    )
    assert ((pixels_per_step.abs() >= 0.5) & (pixels_per_step.abs() <= 2)).all()
    assert set(pixels_per_step.sign().tolist()) == {-1, 1}
    assert torch.equal(group.valid, (group.grid.abs() <= 1).all(-1))


@pytest.mark.parametrize("amount", [-0.9, 0.3, 1.0])
def test_strong_jitter_matches_torchvision(amount):
    torch.manual_seed(0)
    image, factor = torch.rand(1, 3, 8, 8), 1 + 0.5 * amount
    expected = [
        reference.adjust_brightness(image, factor),
        reference.adjust_contrast(image, factor),
        reference.adjust_saturation(image, factor),
        reference.adjust_hue(image, 0.2 * amount),
    ]
    strengths = strong_view.STRENGTH, strong_view.HUE_TURNS
    found = [blend_jitter(image, torch.full([4], amount), [kind], *strengths) for kind in range(4)]
    assert_close(found, expected, atol=1e-5, rtol=0)


def test_snd_and_entropy_scores():
    torch.manual_seed(0)
    p = (2 * torch.randn(12, 5)).softmax(1).double()
    rows = []
    for i in range(12):
        q = np.array([math.exp(20 * F.cosine_similarity(p[i], p[j], 0)) for j in range(12)])
        rows.append(-(q / q.sum() * np.log(q / q.sum() + 1e-5)).sum())
    assert float(neighbourhood_density(p)) == pytest.approx(np.mean(rows))
    assert float(certainty(p)) == pytest.approx(
        1 - float(torch.distributions.Categorical(p).entropy().mean())
    )


def updates(values):
    return [int(step["dtu/interval"]) for step in values if "dtu/interval" in step]


@pytest.mark.parametrize(
    ("gain", "cap", "intervals"),
    [(0.6, 50, [9, 9]), (0.5, 10, [10, 10]), (0.5, 50, []), (1.0, 7, [7, 7]), (0.0, 1, [1] * 20)],
)
def test_dtu_updates_on_a_majority_or_at_m(from_source, monkeypatch, gain, cap, intervals):
    monkeypatch.setattr(DynamicTeacher, "_gain_rate", lambda *_: torch.tensor(gain))
    settings = {"teacher.max_interval": cap, "train.steps": 20, "tcr.keep": 0}
    assert updates(take_steps(*learner_and_plan("dtst", from_source | settings), 20)) == intervals


def test_dtu_gain_rate_counts_the_batches_whose_score_rose(from_source):
    settings = {"teacher.score": "entropy", "train.steps": 20, "tcr.keep": 0}
    learner, plan = learner_and_plan("dtst", from_source | settings)

    def score(step):
        with torch.no_grad():
            logits = learner.student.eval()(
                as_images(torch.tensor(plan.batch(step, [0])["target"]))
            )
        return (
            -torch.distributions.Categorical(logits=logits.logits.movedim(1, -1)).entropy().mean()
        )

    before = []
    for step in range(9):
        before.append(score(step))
        values = learner.step(step, plan.batch(step, [0]))
    rose = [score(step) > old for step, old in enumerate(before)]
    assert float(values["dtu/gain_rate"]) == pytest.approx(np.mean(rose))


def test_interval_teacher_moves_by_gamma_and_norms_stay_frozen(from_source):
    settings = {"teacher.update": "interval", "teacher.interval": 3, "teacher.gamma": 0.8}
    learner, plan = learner_and_plan("dtst", from_source | settings)
    start = {key: value.clone() for key, value in learner.student.state_dict().items()}
    take_steps(learner, plan, 3)
    student, teacher = learner.student.state_dict(), learner.model().network.state_dict()
    for key, value in start.items():
        if ".bn" in key:
            assert torch.equal(student[key], value) and torch.equal(teacher[key], value)
        elif value.is_floating_point():
            assert_close(teacher[key], 0.8 * value + 0.2 * student[key])
    assert not torch.equal(student["head.classifier.weight"], start["head.classifier.weight"])


def test_source_free_run_needs_no_source_and_records_where_it_began(
    from_source, source_run, tmp_path
):
    run = train_here(
        tmp_path,
        "dtst",
        from_source | {"data.source": "gone", "teacher.gamma": 1, "model.renormalise": False},
    )
    experiment = run.experiment()
    assert experiment.config.data.source is None
    assert experiment.fingerprints["model.init"] == source_run.result().weights_sha256
    # The result is the teacher, which with γ = 1 never left the source model.
    assert (
        weights_sha256(api.load_model(run.path).network.state_dict())
        == source_run.result().weights_sha256
    )


def test_schedule_is_dtsts(from_source):
    learner, _ = learner_and_plan("dtst", from_source | {"train.steps": 20_000})
    assert isinstance(learner.optimiser, torch.optim.SGD)
    assert (learner.config.tcr.interval, learner.config.teacher.max_interval) == (4000, 50)
    for t in (1, 9999, 19_999):
        assert learning_rate(learner.config, t) == pytest.approx(2.5e-4 * (1 - t / 62_500) ** 0.9)


@pytest.mark.parametrize("seed", range(4))
def test_reliability_is_iou_and_donors_are_the_top_c(seed):
    rng = np.random.default_rng(seed)
    now, before = rng.integers(3, size=(2, 6, 6))
    expected = [
        ((now == k) & (before == k)).sum() / ((now == k) | (before == k)).sum() for k in range(3)
    ]
    assert class_iou(
        confusion_matrix(before.astype(np.uint8), now.astype(np.uint8), 4), 0
    ).tolist() == pytest.approx([*expected, 0])

    reliability, keep = rng.random((20, 3)) * (rng.random((20, 3)) < [0.8, 0.3, 0]), rng.random()
    for column, chosen in zip(reliability.T, choose_donors(reliability, keep).T, strict=True):
        ranked = sorted(np.flatnonzero(column), key=lambda row: -column[row])
        assert set(np.flatnonzero(chosen)) == set(ranked[: math.ceil(keep * len(ranked))])


def test_image_weights_match_the_references_running_count():
    rng = np.random.default_rng(0)
    present = rng.random((12, 4)) < [1, 0.6, 0.3, 0.15]
    counts, drawn = np.ones(4), np.zeros(12)
    for _ in range(20_000):
        chances = 1 / np.log(1.01 + counts / counts.sum())
        row = rng.choice(np.flatnonzero(present[:, rng.choice(4, p=chances / chances.sum())]))
        counts += present[row]
        drawn[row] += 1
    assert balanced_weights(present) == pytest.approx(drawn / drawn.sum(), abs=0.012)


def test_acs_rates_and_image_weights_reach_the_samplers(from_source, monkeypatch):
    settings = {"tcr.classes": ["road", "sky", "building"], "tcr.keep": 1, "data.batch": 8}
    learner, plan = learner_and_plan("dtst", from_source | settings)
    take_steps(learner, plan, 1)
    part, group, drawn = learner.parts["tcr"], learner.last_group, []
    part.donors[:, [0, 1, 4]] = part.donors.any(1, keepdim=True)
    monkeypatch.setattr(tcr, "scatter_objects", lambda donor, wanted, *_: drawn.append(wanted))
    group.class_scores = torch.tensor([0.9, 0.6, 0, 0, 0.1, 0, 0])
    for group.step in range(50):
        part.mix(group, group.pseudo)
    expected = np.array([0.1, 0.4, 0, 0, 0.9]) / 1.4
    assert np.bincount(drawn) / 400 == pytest.approx(expected, abs=0.06)

    part.settings = part.settings.model_copy(update={"classes": None})
    for scores, pasted in [([0.5, 0.02, 0, 0, 0.03], [1, 4]), ([0.5, 0.2, 0, 0, 0.3], [1])]:
        group.class_scores = torch.tensor([*scores, 0, 0])
        part.mix(group, group.pseudo)
        assert group.diagnostics["tcr/rate"].nonzero().flatten().tolist() == pasted

    only_third = type(plan)(learner.config, target_weights=np.eye(8)[3])
    assert set(only_third.batch(0, [0])["target_pick"][:, 0]) == {3}


def test_tcr_keeps_frame_sized_masks_only_for_donors(from_source):
    settings = {"tcr.classes": ["road"], "tcr.keep": 0.25, "tcr.interval": 1}
    learner, plan = learner_and_plan("dtst", from_source | settings)
    take_steps(learner, plan, 1)
    learner.begin_phase(1)
    part = learner.parts["tcr"]
    assert 1 <= part.donors.sum() <= 2
    assert torch.equal(part.masks.offsets.diff() > 0, part.donors.any(1))
    assert part.history[0].shape == (24, 32)
    assert sum(value.nbytes for value in part.state_dict().values()) < 8 * 96 * 128 / 10


@pytest.mark.parametrize("seed", range(6))
def test_pasted_objects_keep_pixels_and_labels_together(seed):
    mask = np.zeros((60, 80), np.uint8)
    mask[5:15, 5:12], mask[15:20, 5:12], mask[40:46, 40:46] = 1, 2, 2
    mask[30, 30], mask[50:58, 60:70] = 1, 3  # a speck, and a class that was not asked for
    canvas = np.zeros((64, 64, 3), np.uint8), np.full((64, 64), 255, np.uint8)
    scatter_objects((np.dstack([mask * 50] * 3), mask), 1, [2], canvas, np.random.default_rng(seed))
    assert set(np.unique(canvas[1])) == {1, 2, 255}
    assert np.array_equal(canvas[0][..., 0], np.where(canvas[1] == 255, 0, canvas[1] * 50))
    assert 105 <= (canvas[1] != 255).sum() <= 141 * 2.5**2


def test_dsu_moves_each_statistic_by_its_spread_over_the_batch():
    torch.manual_seed(0)
    images = torch.randn(4, 3, 9, 9) * (1 + torch.rand(4, 3, 1, 1)) + torch.randn(4, 3, 1, 1)
    noise = torch.rand(2, 4, 3, 1, 1)
    styled = perturb_statistics(images, noise)
    for statistic, draw in zip((torch.mean, torch.std), noise[..., 0, 0], strict=True):
        old = statistic(images, (2, 3))
        assert_close(statistic(styled, (2, 3)), old + draw * old.std(0), atol=1e-4, rtol=0)


def test_source_statistics_are_replaced_by_the_targets_but_imagenets_are_kept(
    tiny, from_source, tmp_path
):
    learner, plan = learner_and_plan("dtst", from_source)
    stem = learner.student.encoder.network.conv1
    images = np.concatenate([plan.batch(step, range(4))["target"] for step in range(8)])
    maps = stem[0](learner.student.normalise(as_images(torch.tensor(images))))
    for network in (learner.student, learner.parts["teacher"].network):
        norm = network.encoder.network.conv1[1]
        assert_close(norm.running_mean, maps.mean((0, 2, 3)))
        assert (norm.training, norm.momentum) == (False, 0.1)

    frozen = train_here(tmp_path, "dtst-source", tiny)
    learner, _ = learner_and_plan("dtst", from_source | {"model.init": frozen.path})
    assert_close(learner.student.state_dict(), api.load_model(frozen.path).network.state_dict())
