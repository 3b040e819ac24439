"""A fixed teacher, and the student that `distill` plans for it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, claimed, command, experiment, failing_at, learner_and_plan, train_here
from test_imagery import NAMES, field, on, prepared

from raysegda import api
from raysegda.adapt import distillation
from raysegda.config.migration import ADDED
from raysegda.config.schema import Architecture
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.models.networks import build_network
from raysegda.models.trained import TrainedModel
from raysegda.train.loop import Loop


@pytest.fixture(scope="module")
def taught(tiny, source_run):
    """The day scenes, which the teacher knows, as the images."""
    settings = {"teacher.model": str(source_run.path), "data.target": tiny["data.source"]}
    return tiny | settings | {"data.source": None, "data.val": None, "data.batch": 4}


@pytest.mark.parametrize("scale", [1, 2])
def test_each_crop_has_the_labels_that_predict_gives_there(scale, taught):
    settings = taught | {"source.scale": scale, "data.oversample": 0.5}
    learner, plan = learner_and_plan("distill", settings)
    learner.begin_phase(0)
    teacher, images = api.load_model(taught["teacher.model"]), Dataset(taught["data.target"])
    side = 64 // scale
    for step in range(3):
        learner.step(step, plan.batch(step, [0]))
        group = learner.last_group
        for slot, (row, top, left, flip) in enumerate(group.target_pick):
            image = images.image(row)
            where = np.s_[top : top + side, left : left + side]
            pixels, mask = (
                a[where][:, :: -1 if flip else 1] for a in (image, teacher.segment(image))
            )
            assert (
                group.teacher_labels[slot].numpy() == mask.repeat(scale, 0).repeat(scale, 1)
            ).all()
            window = torch.tensor(pixels / 255).float().permute(2, 0, 1)[None]
            enlarged = F.interpolate(window, scale_factor=scale, mode="bilinear")[0]
            torch.testing.assert_close(group.crop[slot], enlarged, atol=1 / 255, rtol=0)


def test_the_teacher_is_paid_once_a_frame_and_a_resumed_run_is_the_same(
    taught, tmp_path, monkeypatch
):
    calls, segment = [], TrainedModel.segment_with_confidence
    counted = lambda *arguments: calls.append(1) or segment(*arguments)  # noqa: E731
    monkeypatch.setattr(TrainedModel, "segment_with_confidence", counted)
    settings = taught | {"teacher.flip": True, "train.checkpoint_every": 2}
    whole = train_here(tmp_path / "whole", "distill", settings)
    run = claimed(tmp_path / "broken", "distill", settings)
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(3)).train()
    Loop(run, CPU).train()
    assert run.result() == whole.result()
    assert len(calls) == len(Dataset(taught["data.target"]))


def test_the_student_learns_the_teachers_masks_and_inherits_its_history(taught, tmp_path):
    run = train_here(tmp_path, "distill", taught | {"train.steps": 60, "optim.lr": 3e-3})
    student, teacher = (api.load_model(path) for path in (run.path, taught["teacher.model"]))
    image = Dataset(taught["data.target"]).image(0)
    wanted = teacher.segment(image)
    assert (
        (student.segment(image) == wanted).mean()
        > 0.85
        > np.bincount(wanted.ravel()).max() / wanted.size
    )
    assert student.trained_on == teacher.trained_on != {}


def test_the_teacher_finds_its_bands_among_those_of_other_images(tiny, tmp_path):
    fields = [field(seed) for seed in range(2)]
    own = prepared(tmp_path / "own", fields, NAMES)
    reversed_bands = [(pixels[..., ::-1], mask) for pixels, mask in fields]
    other = prepared(tmp_path / "other", reversed_bands, NAMES[::-1])
    settings = on(tiny, own) | {"train.steps": 15, "optim.lr": 3e-3}
    teacher = train_here(tmp_path / "teacher", "source-only", settings).path
    model = api.load_model(teacher)
    assert distillation.plan_student(model, other)[0]["data.target_size"] == [32, 32]
    learner, plan = learner_and_plan(
        "distill", on(tiny, None, other) | {"teacher.model": str(teacher)}
    )
    learner.begin_phase(0)
    learner.step(0, plan.batch(0, [0]))
    wanted = model.segment(fields[0][0])
    assert 0.1 < wanted.mean() < 0.9
    assert (learner.parts["teacher"].labels_of(0)[0] == wanted).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher.model": None}, "Add teacher.model"),
        ({"teacher.model": "nowhere"}, "teacher.model: There is no model"),
        ({"tcr.keep": 0.5}, "tcr.keep needs a teacher that follows"),
        ({"strong_view.enabled": True}, "strong_view.enabled needs a teacher that follows"),
        ({"pseudo.negative_weight": 1}, "negative_weight needs a teacher that follows"),
        ({"pseudo.rule": "adaptive"}, "adaptive needs a teacher that follows"),
    ],
)
def test_what_a_fixed_teacher_cannot_do_is_refused(settings, message, taught):
    with pytest.raises(InputError, match=message):
        experiment("distill", taught | settings)


def test_the_student_costs_a_tenth_of_a_large_teacher_and_a_small_one_is_named(taught):
    fields = {"encoder": "dinov2_small", "head": "detail", "width": 32, "tune": "none"}
    fields |= {"dilations": [1], "align_corners": False, "hrda": False}
    architecture = Architecture.model_validate(ADDED["model"] | fields)
    network, images = build_network(architecture, 3).eval(), Dataset(taught["data.target"])
    teacher = TrainedModel(network, architecture, list("abc"), (256, 256), None, precision="fp32")
    work = distillation.operations(teacher, np.zeros((64, 64, 3), np.uint8))
    by_formula = 12 * (24 * 384**2 * 257 + 4 * 384 * 257**2)
    assert work == pytest.approx(by_formula, rel=0.05)

    teacher.frame_size = 384, 384
    settings, warnings = distillation.plan_student(teacher, images)
    assert not warnings
    assert math.prod(settings["data.target_size"]) <= images.image(0)[..., 0].size
    _, warnings = distillation.plan_student(api.load_model(taught["teacher.model"]), images)
    assert "small already" in warnings[0]


@pytest.mark.ray
@pytest.mark.slow
def test_the_command_trains_registers_and_then_has_nothing_to_do(taught, scenes, tmp_path):
    small = ["model.encoder=test_resnet", "model.pretrained=false", "train.steps=4"]
    arguments = ["distill", taught["teacher.model"], scenes / "night", *small, "--out", "out"]
    arguments += ["--val", scenes / "shards/val", "--register", "fast"]
    for _ in range(2):
        done = command(arguments, tmp_path)
        assert done.code == 0, done.stderr
        assert "on data.val" in done.stdout and "version 1" in done.stdout
    assert api.load_model(tmp_path / "out").architecture.encoder == "test_resnet"
