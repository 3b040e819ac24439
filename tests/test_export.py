"""`export`, and exported files as models. The oracle is the trained model, or OpenCV or torch."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import command
from PIL import Image
from scipy.special import softmax
from test_foreign import CARD, LABELS, card, saved, stirred  # noqa: F401
from torch import nn
from typer.testing import CliRunner

from raysegda import api
from raysegda.cli import app
from raysegda.config.inference import Inference
from raysegda.config.schema import Architecture
from raysegda.data.blending import segment_whole
from raysegda.data.dataset import Dataset
from raysegda.data.images import fit_image, fitted_size
from raysegda.data.intake import Intake
from raysegda.data.scenes import CLASSES, draw_scene
from raysegda.errors import InputError
from raysegda.inference.export import framing, network, quantisation, resizing, windows, writing
from raysegda.inference.export.builder import Builder
from raysegda.inference.export.header import Header
from raysegda.inference.export.runtimes import OnnxRuntime
from raysegda.models.heads import Output
from raysegda.models.networks import build_network
from raysegda.models.trained import TrainedModel
from raysegda.models.windows import average, sliding
from raysegda.runs.automatic import DAFORMER

SATELLITE = Intake(
    count=6,
    dtype="int16",
    nodata=-7,
    order=(4, 3, 2, 6, 1),
    names=("",) * 5,
    low=(100, 0, -50, 900, 10),
    high=(3000, 2500, 800, 9000, 400),
    image_size=(80, 64),
    to_scale=True,
)


def graph_of(write, example):
    """Runs what `write` makes of the input."""
    op = Builder("test")
    result = write(op, op.value("image"))
    kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    given = onnx.helper.make_tensor_value_info("image", kind, [None] * example.ndim)
    output = onnx.helper.make_empty_tensor_value_info(result.name)
    graph = onnx.helper.make_graph(op.nodes, "test", [given], [output], op.constants)
    versions = {"opset_imports": [onnx.helper.make_opsetid("", network.OPSET)], "ir_version": 10}
    return OnnxRuntime(onnx.helper.make_model(graph, **versions).SerializeToString())(example)[0]


def scene(width, height, intake=None, seed=0):
    rng = np.random.default_rng(seed)
    image = cv2.resize(draw_scene(rng, night=True)[0], (width, height))
    if intake is None or intake.plain:
        return image
    deep = image[..., np.arange(intake.count) % 3] * rng.uniform(5, 40, intake.count) - 200
    deep[: height // 5, : width // 4] = intake.nodata
    deep[-1, -1, 0] = -9999
    return deep.astype(intake.dtype)


def untrained(path, intake=None, frame=(160, 96), window=None, **architecture):
    """Random weights, but with masks of several classes."""
    torch.manual_seed(0)
    intake, tiny = intake or Intake(), {"encoder": "test_resnet", "head": "mlp", "width": 16}
    norms = {"mean": [0.4] * 3, "std": [0.25] * 3, "bands": list(intake.order)}
    settings = Architecture.model_validate(DAFORMER.model_dump() | tiny | norms | architecture)
    built = build_network(settings, len(CLASSES))
    model = TrainedModel(built, settings, CLASSES, frame, window, precision="fp32", intake=intake)
    for layer in built.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.logits(intake.scaled(scene(128, 128, intake)))  # sets BatchNorm's statistics
    model.save(path)
    return path


def assert_same_masks(model, file, min_classes=2):
    sizes = (300, 170), (61, 190), (128, 128), (45, 7)
    trained, exported = api.load_model(model, Inference(precision="fp32")), api.load_model(file)
    found, alone = set(), OnnxRuntime(file.read_bytes())
    for seed, size in enumerate(sizes):
        image = scene(*size, trained.intake, seed)
        mask = trained.segment(image)
        assert np.mean(exported.segment(image) == mask) >= 0.995, size
        found |= set(np.unique(mask))
        mask[(image == trained.intake.nodata).all(2)] = 255  # as `predict` writes it
        assert np.mean(alone(image[None])[0] == mask) >= 0.995, size
    assert len(found) >= min_classes
    image = scene(*sizes[0], trained.intake)
    # A map's tile may be larger than the model's own, with --tile.
    assert np.abs(exported.probabilities(image) - trained.probabilities(image)).mean() < 1e-3
    other = api.load_model(file, Inference(runtime="openvino"))
    assert np.mean(other.mask_in_the_file(image) == alone(image[None])[0]) >= 0.995


@pytest.fixture(scope="module")
def exported(source_run, tmp_path_factory):
    return api.export(source_run.path, tmp_path_factory.mktemp("exported") / "day.onnx").path


def test_file_stands_alone(exported, source_run):
    import onnxruntime

    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in onnx.load(exported).graph.node} == {""}
    assert b"site-packages" not in exported.read_bytes()
    session = onnxruntime.InferenceSession(exported)
    described = [(v.name, v.type, v.shape) for v in (*session.get_inputs(), *session.get_outputs())]
    assert described == [
        ("image", "tensor(uint8)", [1, "height", "width", 3]),
        ("mask", "tensor(uint8)", [1, "height", "width"]),
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for size in (1, 1), (203, 150):
        image = scene(*size)
        (mask,) = session.run(None, {"image": image[None]})
        assert np.mean(mask[0] == api.load_model(source_run.path).segment(image)) >= 0.995
    assert_same_masks(source_run.path, exported)


slow = pytest.mark.slow
KINDS = {
    "bands": {"head": "detail", "tune": "none", "detail_stride": 1, "intake": SATELLITE},
    "hrda": {"hrda": True, "window": (64, 128), "frame": (256, 160)},
    "detail": {"head": "detail", "tune": "none", "encoder": "dinov2_small", "token_size": 14},
    "coarse tokens": {"head": "detail", "encoder": "dinov2_small", "token_size": 40},
    "daformer": {"head": "daformer", "encoder": "mit_b0"},
    "deeplabv2": {"head": "deeplabv2", "encoder": "resnet18", "align_corners": True, "frame": None},
    "student": {"encoder": "mobilenetv3_large_100"},
    "adapter": {"encoder": "dinov2_small"},
    "deep mlp": {"intake": SATELLITE.model_copy(update={"to_scale": False, "dtype": "float32"})},
}


@pytest.mark.parametrize(
    "kind", ["bands", *(pytest.param(kind, marks=slow) for kind in list(KINDS)[1:])]
)
def test_masks_are_the_models_at_any_size(kind, tmp_path):
    model = untrained(tmp_path / "model.safetensors", **KINDS[kind])
    assert_same_masks(model, api.export(model, tmp_path / "model.onnx").path)


@slow
@pytest.mark.parametrize("kind", ["segformer", "upernet", "unet", "factory"])
def test_masks_are_those_of_a_users_own_model(kind, saved, tmp_path):  # noqa: F811
    model = saved[0] / kind  # Where it finds one class, its probabilities still tell.
    assert_same_masks(model, api.export(model, tmp_path / "model.onnx").path, min_classes=1)


@slow
def test_swin_pads_at_any_size(tmp_path):
    torch.manual_seed(0)
    swin = hf.SwinConfig(
        embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    widths = {"hidden_size": 8, "auxiliary_channels": 8, "auxiliary_in_channels": 32}
    config = hf.UperNetConfig(backbone_config=swin, **LABELS, **widths)
    stirred(hf.UperNetForSemanticSegmentation(config)).save_pretrained(model := tmp_path / "swin")
    card(model / "raysegda.yaml", **CARD)
    assert_same_masks(model, api.export(model, tmp_path / "model.onnx").path, min_classes=1)


@pytest.mark.parametrize("size", [(5, 9), (16, 12), (17, 40), (33, 24), (50, 13)])
def test_windows_and_tiles_are_the_models(size):
    image = np.random.default_rng(0).random((1, *size, 2), np.float32)
    frame, box = image.transpose(0, 3, 1, 2).copy(), (32, 40)

    def centred(op, maps):
        return maps - op.ReduceMean(maps, [2, 3])

    ours = graph_of(
        lambda op, x: windows.in_windows(op, x, (12, 16), 2, partial(centred, op)), frame
    )
    places = sliding(size, (16, 12))
    crops = [torch.tensor(frame[..., rows, columns]) for rows, columns in places]
    expected = average((crop - crop.mean((2, 3), keepdim=True) for crop in crops), places)
    assert np.allclose(ours, expected, atol=1e-5)

    def in_tiles(op, x):
        def of_tile(tile):
            return op.Softmax(centred(op, op.Transpose(tile, perm=[0, 3, 1, 2])) * 9.0, axis=1)

        return windows.in_tiles(op, x, intake, 2, of_tile)

    def probabilities(tile):
        return softmax(9 * (tile - tile.mean((0, 1))), 2).transpose(2, 0, 1)

    intake, image = Intake(image_size=box, to_scale=True), image.repeat(3, 1).repeat(3, 2)
    tile = intake.tile_for(image.shape[2:0:-1]) or (999, 999)
    confidence = segment_whole(probabilities, image[0], tile)[1]
    assert np.abs(255 * graph_of(in_tiles, image)[0].max(0) - confidence).max() < 0.51


@pytest.mark.parametrize("seed", range(8))
def test_frame_is_the_models(seed):
    rng = np.random.default_rng(seed)
    deep = SATELLITE.model_copy(update={"dtype": "float32", "to_scale": seed % 4 == 1})
    intake = deep if seed % 2 else Intake(order=(3, 2, 1), image_size=(80, 64), to_scale=seed == 2)
    box, size = (tuple(rng.integers(40, 300, 2).tolist()) for _ in "ab")
    image = rng.integers(256, size=(*size[::-1], intake.count)).astype(intake.dtype)
    if seed % 2:
        image = image * 50 - 500
        image[0, :4, 3] = np.nan, np.inf, -9999, -7
    facts = {"classes": CLASSES, "unscored": [], "trained_on": {}, "align_corners": False}
    header = Header(**facts, intake=intake, frame_size=box, min_side=1, window=None)
    ours = graph_of(lambda op, x: framing.frame_of(op, x, header), image[None])[0].transpose(
        1, 2, 0
    )
    expected = fit_image(intake.scaled(image), fitted_size(*size, intake.frame_box(size, box)))
    errors = np.abs(ours - expected / (1 if seed % 2 else 255))
    assert errors.max() < 1.01 / 255
    assert np.mean(errors > 1e-3) < 1e-4


@pytest.mark.parametrize("seed", range(8))
def test_argmax_is_the_plain_one(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(1, rng.integers(1, 9), *rng.integers(1, 20, 2))).astype(np.float32)
    logits[0, 0] += seed  # so that some areas have one winner
    size, corners = rng.integers(1, 70, 2).tolist(), bool(seed % 2)
    ours = graph_of(
        lambda op, x: resizing.upsampled_argmax(op, x, op.constant(size), corners), logits
    )
    plain = F.interpolate(torch.tensor(logits), size, mode="bilinear", align_corners=corners)
    assert np.array_equal(ours, plain.argmax(1))


def test_adaptive_pooling_is_torchs_at_any_size():
    class Pooling(nn.Module):
        mean = torch.zeros(1, 3, 1, 1)

        def forward(self, images):
            return Output(F.adaptive_avg_pool2d(images, (3, 6)), [], images)

    run = OnnxRuntime(network.traced(Pooling()).SerializeToString())
    for size in (1, 4), (12, 12), (17, 50):
        maps = torch.rand(1, 3, *size)
        assert np.allclose(run(maps.numpy())[0], Pooling()(maps).logits, atol=1e-6)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("target", [5, 37, 50])
def test_antialiasing_is_torchs(mode, target):
    maps = np.random.default_rng(0).random((1, 1, 37, 3), np.float32)

    def resize(op, x):
        return op.MatMul(network._filter(op, *map(op.constant, (37, target)), mode == "bicubic"), x)

    expected = F.interpolate(torch.tensor(maps), (target, 3), mode=mode, antialias=True)
    assert np.allclose(graph_of(resize, maps), expected, atol=1e-5)


def test_predict_and_evaluate_need_no_torch(exported, source_run, scenes, tmp_path):
    script = """
import sys
from raysegda import api
model, data, out = sys.argv[1:]
api.predict(model, data, out, confidence=True, overlays=True)
print(api.evaluate(model, data).miou, *{"torch", "mlflow", "ray"} & set(sys.modules))
"""
    data, ours, theirs = scenes / "shards/day", tmp_path / "ours", tmp_path / "theirs"
    arguments = [sys.executable, "-c", script, exported, data, ours]
    (miou,) = subprocess.check_output(arguments, env={"OMP_NUM_THREADS": "2"}, text=True).split()
    assert float(miou) == pytest.approx(api.evaluate(source_run.path, data).miou, abs=0.05)
    for mask in api.predict(source_run.path, data, theirs, confidence=True).masks:
        for name in mask.name, f"confidence/{mask.name}":
            first, second = (np.array(Image.open(folder / name), int) for folder in (ours, theirs))
            assert np.mean(np.abs(first - second) <= ("/" in name)) > 0.999
    assert "not held out" in api.evaluate(exported, data).caveats[0]


def test_openvino_gives_the_same_masks(exported, scenes, tmp_path):
    arguments = ["predict", exported, scenes / "val", "--out", "masks", "--runtime", "openvino"]
    done = command(arguments, tmp_path, variables={"OMP_NUM_THREADS": "2", "CI": ""})
    assert (done.code, done.outside) == (0, ""), done.stderr
    for mask in api.predict(exported, scenes / "val", tmp_path / "usual").masks:
        other = Image.open(tmp_path / "masks" / mask.name)
        assert np.mean(np.array(other) == np.array(Image.open(mask))) > 0.999


def test_int8_reports_what_changed(exported, source_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(quantisation, "MIN_CHANNELS", 16)
    file, images = tmp_path / "small.onnx", scenes / "day/images"
    arguments = ["export", source_run.path, "--out", file, "--int8", images]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert "calibrated on 8 of the images and compared on 4 others" in printed
    held_out = [np.array(Image.open(path)) for path in sorted(images.iterdir())[1::3]]
    masks = [list(map(api.load_model(path).segment, held_out)) for path in (exported, file)]
    agreement = 100 * np.mean(np.equal(*masks))
    assert 97 < agreement < 100
    assert f"{agreement:.2f}% keep their class" in printed
    assert file.stat().st_size < 0.6 * exported.stat().st_size


def test_int8_survives_a_transformers_outlying_channels():
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(64) < 2, 200, 1).astype(np.float32)
    weights = [(rng.normal(size=(64, 64)) / sizes[:, None] / 16).astype(np.float32) for _ in "qkv"]
    op = Builder("test")
    shared = op.LayerNormalization(op.value("x"), sizes, 0.1 * sizes)
    own = op.LayerNormalization(op.value("x"), sizes, 0.2 * sizes)
    query, key, value = map(op.MatMul, (shared, shared, own), weights)
    op.MatMul(op.Softmax(op.MatMul(query, op.Transpose(key))), value).named("y")
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [None, 64])] for name in "xy"]
    graph = onnx.helper.make_graph(op.nodes, "test", *ends, op.constants)
    versions = {"opset_imports": [onnx.helper.make_opsetid("", network.OPSET)], "ir_version": 10}
    exact = onnx.helper.make_model(graph, **versions)
    *frames, unseen = rng.normal(size=(9, 50, 64)).astype(np.float32)
    rounded = quantisation.quantised(exact, frames)
    assert sum(node.op_type == "QuantizeLinear" for node in rounded.graph.node) == 5
    first, second = (OnnxRuntime(m.SerializeToString())(unseen)[0] for m in (exact, rounded))
    assert 0 < np.std(first - second) < 0.1 * np.std(first)


class Branching(nn.Module):
    """Right only for frames like the one that it is traced on."""

    def __init__(self, trained):
        super().__init__()
        self.trained, self.mean = trained, trained.mean

    def forward(self, images):
        return self.trained(images if images.shape[2] < images.shape[3] else images.flip(1))


def test_graph_that_differs_is_refused(source_run):
    model = api.load_model(source_run.path)
    with pytest.raises(InputError, match="differs from the model on an image of 211×333"):
        writing.Exporter(replace(model, network=Branching(model.network)))


def test_bad_input_is_refused_before_any_work(exported, source_run, scenes, tmp_path, monkeypatch):
    monkeypatch.delattr(writing, "traced")
    model, out = source_run.path, tmp_path / "new.onnx"
    (theirs := tmp_path / "theirs.onnx").write_bytes(b"a file of the user's")
    (broken := tmp_path / "broken.png").write_bytes(b"\x89PNG")
    Image.fromarray(np.ones((40, 40), np.uint16)).save(deep := tmp_path / "deep.png")
    for message, arguments, options in [
        ("not one of raysegda's", (model, theirs), {}),
        ("ends in .onnx", (model, tmp_path / "model.pt"), {}),
        ("exported already", (exported, out), {}),
        ("no images at", (model, out), {"int8": tmp_path / "nowhere"}),
        ("broken.png", (model, out), {"int8": broken}),
        ("deep.png has .* uint16", (model, out), {"int8": deep}),
    ]:
        with pytest.raises(InputError, match=message):
            api.export(*arguments, **options)
    assert not out.exists()

    other = onnx.load(exported)
    del other.metadata_props[:]
    onnx.save(other, plain := tmp_path / "plain.onnx")
    onnx.helper.set_model_props(other, {"format_version": "99"})
    onnx.save(other, newer := tmp_path / "newer.onnx")
    for message, file, inference in [
        ("no file", out, None),
        ("may be damaged", theirs, None),
        ("not written by raysegda", plain, None),
        ("Upgrade raysegda", newer, None),
        ("--flip needs the trained model", exported, Inference(flip=True)),
        ("--window is fixed", exported, Inference(window=64)),
        ("--runtime is for an exported file", model, Inference(runtime="openvino")),
    ]:
        with pytest.raises(InputError, match=message):
            api.load_model(file, inference)
    with pytest.raises(InputError, match="uint8 RGB"):
        api.load_model(exported).segment(Dataset(scenes / "shards/val").image(0) / 255)
