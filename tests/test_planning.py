"""The plan that follows from the data and the budget, and what a run says before it starts."""

import joblib
import numpy as np
import pytest
import timm
import torch
from helpers import CPU, claimed, experiment, failing_at, learner_and_plan, train_here
from PIL import Image

from raysegda import api
from raysegda.config.loading import load_config
from raysegda.data.images import fitted_size
from raysegda.data.plan import SamplePlan
from raysegda.data.sampling import covering_rows
from raysegda.data.survey import thicknesses
from raysegda.errors import InputError
from raysegda.runs.caveats import caveats
from raysegda.runs.resolve import resolve
from raysegda.runs.summary import summary
from raysegda.train import loop
from raysegda.train.loop import Loop

NO_BF16 = {"train.precision": "fp32", "train.device": "cpu"}


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)


def dataset_of(folder, masks, classes=("ground", "crack")):
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        for number, mask in enumerate(masks):
            Image.fromarray(mask).save(folder / kind / f"{number}.png", compress_level=1)
    (folder / "classes.txt").write_text("\n".join(classes))
    return {"data.source": api.prepare("folder", folder, folder / "out")[""].location}


@pytest.fixture(scope="module")
def cracks(tmp_path_factory):
    mask = np.zeros((3000, 4000), np.uint8)
    for left in range(20, 4000, 40):
        mask[100:2900, left + left % 7 : left + left % 7 + 3] = 1
    return dataset_of(tmp_path_factory.mktemp("cracks"), [mask])


@pytest.mark.parametrize("presets", [["laptop"], ["laptop-dinov2"], []])
def test_no_crack_is_lost_to_resizing(cracks, presets):
    config = resolve(load_config(["source-only", *presets], cracks | NO_BF16)).config
    label = SamplePlan(config).source.label(0)
    assert np.count_nonzero(np.diff(label[len(label) // 2].astype(int)) == 1) == 100
    assert fitted_size(4000, 3000, config.data.target_size) == label.shape[::-1]


def test_thin_classes_get_pixels_and_thick_ones_do_not_pay_for_them(cracks, tmp_path):
    mask = np.zeros((1500, 2000), np.uint8)
    mask[400:1000, 500:1500] = 1
    thin, thick = (
        experiment("source-only", data | NO_BF16).config
        for data in (cracks, dataset_of(tmp_path, [mask]))
    )
    assert thin.data.source_size[0] > 3500 > 500 > thick.data.source_size[0]
    assert (thin.model.detail_stride, thin.loss.dice) == (1, 1)
    assert max(thin.data.crop) <= 160


def test_thickness_is_a_lines_width():
    mask = np.zeros((200, 300), np.uint8)
    mask[:, 100:105], mask[50, 200:] = 1, 2
    assert thicknesses(mask)[1:3] == pytest.approx([5, 1], rel=0.01)


def test_few_images_are_chosen_to_show_every_class():
    pixels = np.tile([900, 100, 0, 0], (500, 1))
    pixels[[17, 333], 2], pixels[401, 3] = 50, 9
    rows = covering_rows(pixels, 8)
    assert len(rows) == 8
    assert {17, 333, 401} <= set(rows)


def test_more_minutes_buy_more_and_ten_times_the_images_cost_no_more(tmp_path):
    mask = np.zeros((360, 480), np.uint8)
    mask[100:200] = 1
    data = dataset_of(tmp_path, [mask] * 400) | NO_BF16
    short, usual, long = (
        experiment("source-only", data | {"plan.minutes": minutes}).config for minutes in (2, 5, 60)
    )
    assert short.data.source_size < usual.data.source_size < long.data.source_size
    assert short.data.source_images < usual.data.source_images < 400
    assert (usual.model.encoder, long.model.encoder) == ("dinov2_small", "dinov2_base")
    assert {config.model.tune for config in (short, usual, long)} == {"none"}
    gpu = experiment("source-only", data | {"train.device": "gpu", "plan.minutes": 20}).config
    assert (gpu.model.tune, gpu.data.source_images) == ("late", None)


def test_a_resumed_run_keeps_its_plan_on_another_machine(frozen, tmp_path, monkeypatch):
    settings = {k: v for k, v in frozen.items() if "size" not in k} | {"plan.minutes": 0.1}
    run = train_here(tmp_path, "self-training", settings)
    config = load_config(["self-training", "laptop"], settings)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    assert resolve(config).identity() != run.experiment().identity()
    run.check(resolve(config, run.experiment()))
    for change in ({"plan.minutes": 50}, {"model.width": "auto"}):
        with pytest.raises(InputError, match="different experiment"):
            other = load_config(["self-training", "laptop"], settings | change)
            run.check(resolve(other, run.experiment()))


@pytest.mark.parametrize(
    "change", [{"model.pretrained": False}, {"model.hrda": True}, {"model.head": "mlp"}]
)
def test_laptop_falls_back_to_a_small_cnn_where_a_frozen_encoder_cannot_serve(tiny, change):
    config = experiment("source-only", {"data.source": tiny["data.source"]} | change).config
    assert (config.model.encoder, config.model.tune) == ("resnet18.a1_in1k", "all")
    assert (config.data.crop, config.data.source_size) == ((192, 192), (576, 288))


def test_rare_class_sampling_draws_every_class_across_its_images(tiny, tmp_path):
    masks = np.zeros((6, 200, 200), np.uint8)
    for number, length in enumerate([20, 30, 40, 50, 190]):
        masks[number, 100, :length] = 1
    masks[5, 190:192, 190:192] = 2
    data = dataset_of(tmp_path, masks, ["ground", "crack", "speck", "absent"])
    settings = tiny | data | {"data.val": None, "data.target": None, "rare_class.enabled": True}
    resolved = experiment("source-only", settings | {"data.max_class_share": 1, "data.crop": 32})
    batch = SamplePlan(resolved.config).batch(0, range(250))
    rows = batch["source_pick"][:, 0]
    assert np.bincount(rows)[:5] / (rows < 5).sum() == pytest.approx([0.2] * 5, abs=0.07)
    assert (batch["source_label"][rows == 5] == 2).any((1, 2)).mean() > 0.9
    assert "never learned: absent" in "\n".join(summary(resolved))


def test_a_model_that_misses_a_class_says_so_with_and_without_labels(tiny, tmp_path):
    masks = np.zeros((4, 64, 64), np.uint8)
    masks[:, 9, 9] = 1
    data = tiny | dataset_of(tmp_path, masks) | {"data.target": None, "train.steps": 20}
    scored = train_here(tmp_path / "a", "source-only", data | {"data.val": data["data.source"]})
    assert "4 of the images in data.val are also" in caveats(scored)[0]
    assert "crack (IoU 0.0)" in caveats(scored)[1]
    unscored = {"data.val": None, "data.target": data["data.source"]}
    assert (
        "never predicts crack"
        in caveats(train_here(tmp_path / "b", "source-only", data | unscored))[0]
    )


def test_each_encoder_gets_its_own_normalisation_and_the_model_keeps_it(tiny, tmp_path):
    own = timm.get_pretrained_cfg("test_resnet")
    assert own.mean == (0.5, 0.5, 0.5)
    run = train_here(tmp_path, "source-only", tiny)
    network = api.load_model(run.path).network
    assert (network.mean.flatten().tolist(), network.std.flatten().tolist()) == (
        [*own.mean],
        [*own.std],
    )


@pytest.mark.parametrize(
    "image", [np.zeros((8, 8, 3)), np.zeros((8, 8), np.uint8), np.zeros((3, 8, 8), np.uint8), [[0]]]
)
def test_segment_refuses_what_is_not_uint8_rgb(tiny, image):
    with pytest.raises(InputError, match="H×W×3 array of uint8"):
        learner_and_plan("source-only", tiny)[0].model().segment(image)


def test_an_evaluation_that_fails_loses_no_step(tiny, tmp_path, monkeypatch):
    whole, run = train_here(tmp_path / "a", "dacs", tiny), claimed(tmp_path / "b", "dacs", tiny)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "evaluate", lambda *_: 1 / 0)
        Loop(run, CPU).train()
    assert run.saved_steps() == [4]
    Loop(run, CPU, failing_at(0)).train()
    assert (run.result(), run.curve()) == (whole.result(), whole.curve())
    assert run.final_metrics()["loss/source"] == whole.final_metrics()["loss/source"]


def test_classes_in_another_order_are_matched_by_name(tiny, scenes, source_run, tmp_path):
    names = source_run.experiment().classes
    (tmp_path / "classes.txt").write_text("\n".join(f"{n} = {names.index(n)}" for n in names[::-1]))
    api.prepare("folder", scenes / "day", tmp_path / "turned", tmp_path / "classes.txt")
    settings = tiny | {"model.init": source_run.path}
    results = [
        train_here(
            tmp_path / name, "dacs", settings | {"data.source": data, "data.val": data}
        ).result()
        for name, data in (("a", tiny["data.source"]), ("b", tmp_path / "turned"))
    ]
    assert results[0] == results[1]


def test_vfm_has_its_public_configs_values_and_takes_a_step(tiny):
    config = load_config(["vfm"])
    batch = config.data.batch * config.train.groups
    assert config.optim.lr * config.optim.head_lr_factor == pytest.approx(1e-5 * batch**0.5, 1e-3)
    assert (config.optim.layer_decay, config.warmup_steps, config.mic.ratio) == (0.9, 1500, 0.7)
    small = {"model.encoder": "test_vit", "model.pretrained": False, "train.groups": 1}
    small |= {"feature_loss.encoder": "dinov2_small"}
    learner, plan = learner_and_plan("vfm", tiny | small)
    losses = learner.step(0, plan.batch(0, [0]))
    assert {f"loss/{n}" for n in ("masked", "feature_source", "feature_target")} <= losses.keys()
    assert all(torch.isfinite(value).all() for value in losses.values())
    factors = sorted({group["factor"] for group in learner.optimiser.param_groups})
    assert factors == pytest.approx([*(0.9**n for n in range(6, -1, -1)), 10])


def test_large_images_among_small_ones_keep_their_cracks(tmp_path):
    large = np.zeros((1500, 2000), np.uint8)
    large[:, 1000:1002] = 1
    data = dataset_of(tmp_path, [np.zeros((120, 160), np.uint8)] * 3 + [large])
    assert experiment("source-only", data | NO_BF16).config.data.source_size[0] >= 2000
