"""Presets, their combinations, benchmarks and plug-ins."""

import re

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    EVERYTHING,
    claimed,
    experiment,
    failing_at,
    history,
    learner_and_plan,
    take_steps,
    train_here,
)
from PIL import Image

from raysegda import api
from raysegda.config.benchmarks import BENCHMARKS, CITYSCAPES_CLASSES
from raysegda.config.loading import load_config
from raysegda.config.types import Section
from raysegda.data.plan import INNER, SamplePlan
from raysegda.errors import InputError
from raysegda.models.encoders import Encoder
from raysegda.parts.base import Part
from raysegda.runs.collapse import collapse_warning
from raysegda.runs.directory import Record
from raysegda.runs.resolve import resolve
from raysegda.train.loop import Loop

METHODS = {
    "source-only": {"source"},
    "dtst-source": {"source"},
    "dacs": {"source", "target"},
    "daformer": {"source", "target", "feature_distance"},
    "mic": {"source", "target", "feature_distance", "masked"},
    "dtst": {"target", "negative"},
    "prn-plus": {"source", "target", "prn_source_ce", "prn_source_bce"},
    "prn": {"source", "target", "feature_distance", "contrast_source", "contrast_target"}
    | {f"prn_{domain}_{loss}" for domain in ("source", "target") for loss in ("ce", "bce")},
}


def loss_names(run):
    return {key[5:] for key in run.records()[-1].metrics if key.startswith("loss/")}


@pytest.mark.parametrize("size", ["", pytest.param("hrda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_its_own_losses(tiny, source_run, tmp_path, method, size):
    if method == "dtst":
        start = train_here(tmp_path / "start", "source-only hrda", tiny) if size else source_run
        tiny = tiny | {"model.init": start.path}
    run = train_here(tmp_path / "run", f"{method} {size}", tiny)
    assert loss_names(run) == METHODS[method]
    assert api.evaluate(run.path, tiny["data.val"]).miou == run.result().miou


@pytest.fixture(scope="module")
def joint(from_source):
    """PRN with DTU and TCR, in which all six settings of the joint search act."""
    return from_source | {
        "teacher.update": "dtu",
        "tcr.keep": 0.5,
        "tcr.interval": 2,
        "data.target": from_source["data.source"],  # where the model sees every class
        "train.steps": 6,
    }


@pytest.fixture(scope="module")
def joint_weights(joint, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("joint"), "prn mic", joint).result().weights_sha256


@pytest.mark.parametrize(
    "change",
    [
        {"contrast.weight": 0.5},
        {"prn.source_weight": 1},
        {"prn.threshold": 0},
        {"teacher.max_interval": 2},
        {"tcr.keep": 0.2},
        {"tcr.interval": 3},
        {"tcr.rank": "entropy"},
        {"tcr.balance_images": False},
        {"tcr.companions": [["car", "road"], ["tree", "sky"], ["person", "sidewalk"]]},
        {"prn.replace_noisy": False},
        {"dsu.probability": 1},
        {"mic.ratio": 0.2},
        {"mic.patch": 16},
        {"mic.images": "both"},
        {"pseudo.margins": [0.3, 0.3, 0, 0]},
        {"model.frozen_norm": True},
        {"optim.power": 2},
    ],
    ids=str,
)
def test_each_setting_changes_the_weights(joint, joint_weights, tmp_path, change):
    assert train_here(tmp_path, "prn mic", joint | change).result().weights_sha256 != joint_weights


@pytest.mark.parametrize("break_at", [pytest.param(7, marks=pytest.mark.slow), 9])
def test_everything_together_resumes_to_the_same_weights(tiny, tmp_path, break_at):
    presets, settings = EVERYTHING
    settings = tiny | settings | {"train.steps": 12, "train.checkpoint_every": 2}
    whole, run = train_here(tmp_path / "a", presets, settings), claimed(tmp_path, presets, settings)
    assert loss_names(whole) == METHODS["prn"] | {"masked", "negative"}
    logged = {key for record in whole.records() for key in record.metrics}
    assert {"dtu/gain_rate", "dtu/interval", "tcr/rate/car", "pseudo/share/road"} <= logged
    assert {"pseudo/agreement", "prn/noisy_share", "prn/changed_share"} <= logged
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(break_at)).train()
    Loop(run, CPU).train()
    assert run.result() == whole.result()
    assert history(run) == history(whole)


def test_mic_hides_whole_patches_and_keeps_the_unmixed_labels(tiny):
    settings = {"mix.jitter": 0, "mix.blur": 0, "data.batch": 8}
    learner, plan = learner_and_plan("mic", tiny | settings)
    take_steps(learner, plan, 1)
    group = learner.last_group
    (view,) = learner.parts["mic"].views(group)
    hidden = (learner.student.normalise(view.images) == 0).all(1)
    patches = hidden.view(8, 16, 4, 16, 4).float().mean((2, 4))
    assert set(patches.unique().tolist()) == {0, 1}
    assert float(patches.mean()) == pytest.approx(0.7, abs=0.03)
    assert torch.equal(view.images.movedim(1, -1)[~hidden], group.target.movedim(1, -1)[~hidden])
    assert torch.equal(view.labels, group.teacher_labels)


def write_dataset(folder, classes, size):
    mask = np.arange(size[1]).repeat(size[0]).reshape(size[::-1]) * len(classes) // size[1]
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        Image.fromarray(mask.astype(np.uint8)).save(folder / kind / "a.png")
    (folder / "classes").write_text("\n".join(classes))
    return lambda out: api.prepare("folder", folder, out, folder / "classes")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    prepare = write_dataset(folder / "raw", CITYSCAPES_CLASSES, (512, 256))
    for name in {getattr(b, r) for b in BENCHMARKS.values() for r in ("source", "target", "val")}:
        prepare(folder / name)
    return folder


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_every_benchmark_trains(tiny, root, tmp_path, benchmark):
    small = {key: value for key, value in tiny.items() if not key.startswith("data.")}
    small |= {"data.root": root, "data.crop": 64, "tcr.keep": 0.5, "train.steps": 2}
    run = train_here(tmp_path, f"prn mic {benchmark}", small)
    assert run.experiment().config.data.val == str(root / BENCHMARKS[benchmark].val)
    assert list(run.result().iou) == CITYSCAPES_CLASSES


@pytest.mark.parametrize(
    ("size", "frame", "crop", "rare", "patch", "rows"),
    [
        ([], (1280, 720), 512, 1500, 32, (15, 392)),
        (["hrda"], (2560, 1440), 1024, 6000, 64, (30, 784)),
    ],
)
def test_full_size_settings_are_the_published_ones(root, size, frame, crop, rare, patch, rows):
    config = resolve(load_config(["mic", "gta-cityscapes", *size], {"data.root": root})).config
    assert (config.model.encoder, config.model.head) == ("mit_b5", "daformer")
    assert (config.data.source_size, config.data.crop) == (frame, (crop, crop))
    assert (config.optim.lr, config.optim.head_lr_factor) == (6e-5, 10)
    assert (config.rare_class.min_pixels, config.rare_class.min_crop_pixels) == (3000, rare)
    assert (config.mic.patch, len(config.feature_distance.classes)) == (patch, 10)
    used = np.flatnonzero((SamplePlan(config).batch(0, [0])["target_region"][0] == INNER).any(1))
    assert (used[0], used[-1] + 1) == rows


@pytest.mark.parametrize(
    ("source", "scored", "batch", "crop", "scale", "unlikely"),
    [
        ("gta", (1536, 768), 4, (1280, 704), (1, 1), None),
        ("synthia", (1280, 640), 8, (960, 512), (0.75, 1.25), 1 / 16),
    ],
)
def test_dtst_source_is_its_authors(root, source, scored, batch, crop, scale, unlikely):
    presets = ["dtst-source", f"{source}-cityscapes"]
    config = resolve(load_config(presets, {"data.root": root})).config
    assert (config.data.target_size, config.data.batch, config.data.crop) == (scored, batch, crop)
    assert (config.source.scale, config.source.greyscale) == (scale, 0.1)
    assert config.pseudo.negative_threshold == unlikely


def test_source_crops_are_scaled_and_some_are_grey(tiny):
    settings = tiny | {"source.scale": 2, "source.greyscale": 0.5, "data.batch": 8}
    learner, plan = learner_and_plan("source-only", settings)
    batch, seen = plan.batch(0, [0]), []
    for (row, top, left, flip), label in zip(
        batch["source_pick"], batch["source_label"], strict=True
    ):
        window = plan.source.label(row)[top : top + 32, left : left + 32][:, :: 1 - 2 * flip]
        assert np.array_equal(label, window.repeat(2, 0).repeat(2, 1))
    learner.student.register_forward_hook(lambda _, given, made: seen.extend(given[0]))
    learner.step(0, batch)
    assert 0 < sum(bool(image.std(0).max() < 1e-6) for image in seen) < 8


def test_two_classes_on_small_images_need_no_setting(tiny, tmp_path):
    write_dataset(tmp_path / "raw", ["ground", "crack"], (24, 20))(tmp_path / "data")
    settings = {key: value for key, value in tiny.items() if not key.startswith("data.")}
    settings |= {f"data.{role}": tmp_path / "data" for role in ("source", "target", "val")}
    source = train_here(tmp_path / "prn", "prn mic", settings)
    adapted = train_here(tmp_path / "dtst", "dtst", settings | {"model.init": source.path})
    assert set(adapted.result().iou) == {"ground", "crack"}


@pytest.mark.parametrize(
    ("presets", "change", "message"),
    [
        ("dtst", {"model.init": None}, "Add model.init=MODEL"),
        ("dtst", {"model.init": "nowhere"}, "model.init: There is no model at"),
        ("dtst", {"model.width": 8}, "tensors matched"),
        ("prn dtst", {}, "prn.enabled needs source data"),
        ("source-only", {"tcr.keep": 0.5}, "tcr.keep needs a teacher"),
        ("prn gta-cityscapes", {"data.source": None}, "Add data.root=DIR"),
        ("prn hrda", {"data.crop": 96}, "multiples of 64"),
        ("prn", {"parts": [{"class": "os:system"}]}, "must subclass"),
        ("prn", {"parts": [{"class": "test_methods:Shrink", "wieght": 1}]}, "Did you mean weight?"),
        ("prn", {"model.encoder": "nowhere:Net"}, "cannot import nowhere:Net"),
    ],
)
def test_impossible_combination_names_the_remedy(from_source, tmp_path, presets, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        api.train([*presets.split(), "laptop"], from_source | change, out=tmp_path / "run")


def test_architecture_comes_from_model_init(from_source):
    settings = {key: from_source[key] for key in ("model.init", "data.target")}
    model = resolve(load_config(["dtst"], settings)).config.model
    assert (model.encoder, model.head, model.width) == ("test_resnet", "mlp", 16)


class Shrink(Part):
    class Options(Section):
        weight: float = 0.1

    def losses(self, group, view, output):
        return {f"shrink_{view.name}": self.options.weight * output.logits.square().mean()}


class OneLayer(Encoder):
    def __init__(self, pretrained):
        super().__init__(pretrained)
        self.layer, self.channels = torch.nn.Conv2d(3, 8, 4, 4), [8]

    def forward(self, images):
        return [self.layer(images)]


def test_users_own_encoder_and_part_plug_in(tiny, tmp_path):
    own = {"model.encoder": "test_methods:OneLayer"}
    own["parts"] = [{"class": "test_methods:Shrink", "weight": 2.0}]
    run = train_here(tmp_path, "dacs", tiny | own)
    assert loss_names(run) == {"source", "target", "shrink_source", "shrink_target"}
    assert isinstance(api.load_model(run.path).network.encoder, OneLayer)


def test_class_that_vanishes_after_warm_up_is_named(tiny, tmp_path):
    run = claimed(tmp_path, "prn", tiny | {"train.steps": 100, "teacher.start": 0.2})
    for step in (10, 20):
        run.append(Record(step, 0.0, {}))
    shares = {"car": [0.1, 0.05, 0, 0, 0], "sky": [0.1] * 5, "tree": [0.2, 0, 0, 0, 0]}
    for index in range(5):
        assert collapse_warning(run) is None
        metrics = {f"pseudo/share/{name}": values[index] for name, values in shares.items()}
        run.append(Record(10 * (index + 3), 0.0, metrics))
    assert ", car vanished from the pseudo-labels" in collapse_warning(run)


def test_cityscapes_margins_and_classes_apply_only_to_benchmarks(tiny):
    config = experiment("mic", tiny).config
    assert (config.pseudo.margins, config.tcr.classes) == ([0, 0, 0, 0], None)
