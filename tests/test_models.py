"""Encoders, heads, HRDA and other people's checkpoints."""

import os
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import learner_and_plan, take_steps
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import SegformerConfig, SegformerForImageClassification

from raysegda import api
from raysegda.config.benchmarks import CITYSCAPES_CLASSES
from raysegda.config.migration import IMAGENET
from raysegda.errors import InputError
from raysegda.models.encoders import build_encoder
from raysegda.models.losses import Criterion
from raysegda.models.networks import build_network
from raysegda.models.segmenter import Segmenter
from raysegda.models.trained import TrainedModel
from raysegda.models.weights import rename
from raysegda.runs.automatic import DAFORMER


def architecture(**changes):
    return DAFORMER.model_copy(update={"encoder": "test_resnet", "width": 8} | IMAGENET | changes)


def up(maps, factor=2):
    return F.interpolate(maps, scale_factor=factor, mode="bilinear")


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    torch.manual_seed(0)
    model = SegformerForImageClassification(SegformerConfig()).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 0.1 * (parameter.ndim == 1), 0.1)
    folder = tmp_path_factory.mktemp("mit")
    model.save_pretrained(folder)
    return model.segformer, folder / "model.safetensors"


def test_mit_matches_transformers_segformer(segformer):
    peer, file = segformer
    ours = build_encoder(architecture(encoder="mit_b0"), str(file)).eval()
    for module in ours.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5  # Hugging Face's, everywhere
    images = torch.randn(2, 3, 64, 96)
    expected = peer(images, output_hidden_states=True).hidden_states
    for found, maps in zip(ours(images), expected, strict=True):
        # A classification model keeps its last stage as a sequence.
        assert_close(found, maps if maps.ndim == 4 else maps.mT.reshape(found.shape))


@pytest.mark.parametrize(
    ("size", "count"),
    list(enumerate([3_319_392, 13_151_424, 24_196_288, 44_072_128, 60_842_688, 81_443_008])),
)
def test_mit_sizes(size, count):
    with torch.device("meta"):
        encoder = build_encoder(architecture(encoder=f"mit_b{size}"), False)
    assert sum(p.numel() for p in encoder.parameters()) == count


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap-sprung",)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("size", r"\d+ of 176 tensors matched.*is \[32"),
        ("prefix", "0 of 176 tensors matched"),
        ("truncated", "0 tensors matched"),
        ("code", "0 tensors matched"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_a_count(
    segformer, tmp_path, monkeypatch, fault, message
):
    monkeypatch.chdir(tmp_path)
    tensors, file = load_file(segformer[1]), tmp_path / "weights.pth"
    contents = {"prefix": {f"net.{k}": v for k, v in tensors.items()}, "code": {"x": Trap()}}
    torch.save(contents.get(fault, {"state_dict": tensors}), file)
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(InputError, match=message):
        build_encoder(architecture(encoder="mit_b1" if fault == "size" else "mit_b0"), str(file))
    assert not (tmp_path / "trap-sprung").exists()


TIMM_FAMILIES = ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "test_nfnet"]


def timm_file(folder, tensors):
    save_file(tensors, folder / "weights.safetensors")
    return str(folder / "weights.safetensors")


@pytest.mark.parametrize("classes", [1000, 7, 0])
@pytest.mark.parametrize("name", TIMM_FAMILIES)
def test_timm_encoder_holds_its_files_weights_whatever_the_classifier(name, classes, tmp_path):
    tensors = timm.create_model(name, num_classes=classes).state_dict()
    tensors = {key: torch.rand_like(value, dtype=torch.float32) for key, value in tensors.items()}
    encoder = build_encoder(architecture(encoder=name), timm_file(tmp_path, tensors))
    stored = {value.numpy().tobytes() for value in tensors.values()}
    assert {value.detach().numpy().tobytes() for value in encoder.parameters()} <= stored


@pytest.mark.parametrize("fault", ["prefix", "other model", "part missing", "empty"])
@pytest.mark.parametrize("name", TIMM_FAMILIES)
def test_timm_encoder_never_starts_from_random_weights_unasked(name, fault, tmp_path):
    own = timm.create_model(name).state_dict()
    tensors = {
        "prefix": {f"net.{key}": value for key, value in own.items()},
        "other model": timm.create_model("test_byobnet").state_dict(),
        "part missing": dict(list(own.items())[1:]),
        "empty": {},
    }[fault]
    with pytest.raises(InputError, match=r"\d+ tensors matched"):
        build_encoder(architecture(encoder=name), timm_file(tmp_path, tensors))


def test_deeper_models_weights_are_refused_though_every_tensor_matches(tmp_path):
    file = timm_file(tmp_path, timm.create_model("resnet34").state_dict())
    with pytest.raises(InputError, match=r"100 of 100 .*layer1\.2.* is not in the network"):
        build_encoder(architecture(encoder="resnet18"), file)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.encoder": "mit_b0", "model.head": "daformer"},
        {"model.encoder": "dinov2_small"},
        {"model.encoder": "vgg16_deeplab", "model.head": "deeplabv2"},
        {"model.encoder": "test_resnet", "model.head": "deeplabv2", "model.hrda": True},
        {"model.encoder": "test_convnext"},
        {"model.encoder": "test_vit"},
        {"model.encoder": "swin_tiny_patch4_window7_224"},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_every_kind_of_encoder_trains_under_prn_and_takes_any_size(tiny, changes, tmp_path):
    scratch = {"model.pretrained": False, "feature_distance.weight": 0}
    learner, plan = learner_and_plan("prn", tiny | scratch | changes)
    assert all(v.isfinite().all() for v in take_steps(learner, plan, 2)[1].values())
    assert next(learner.student.encoder.backbone().parameters()).grad is not None
    learner.model().save(tmp_path / "model.safetensors")
    assert api.load_model(tmp_path).segment(np.zeros((45, 171, 3), np.uint8)).shape == (45, 171)


@pytest.fixture
def hrda():
    torch.manual_seed(0)
    network = build_network(architecture(hrda=True), 3).eval()
    for head in (network.head, network.attention):
        torch.nn.init.normal_(head.classifier.weight)

    def scale(images):
        features = network.encoder(network.normalise(images))
        return network.head(features, images).logits, network.attention(
            features, images
        ).logits.sigmoid()

    return network, scale, torch.rand(2, 3, 128, 128)


def test_hrda_training_fusion_and_loss(hrda):
    network, scale, images = hrda
    network.training = True
    output = network(images)
    rows, columns = output.detail[1]
    top, left = rows.start, columns.start
    assert (top % 8, left % 8, rows.stop - top) == (0, 0, 64)
    context, attention = scale(up(images, 0.5))
    detail, _ = scale(images[..., rows, columns])
    inside, placed = torch.zeros(16, 16), torch.zeros(2, 3, 32, 32)
    inside[top // 8 : top // 8 + 8, left // 8 : left // 8 + 8] = 1
    placed[..., top // 4 : top // 4 + 16, left // 4 : left // 4 + 16] = detail
    fused = up((1 - attention * inside) * context) + up(attention * inside) * placed
    assert_close(output.logits, fused)

    labels, weights = torch.randint(3, (2, 128, 128)), torch.rand(2, 128, 128)
    expected = 0.9 * Criterion()(fused, labels, weights)
    expected += 0.1 * Criterion()(detail, labels[:, rows, columns], weights[:, rows, columns])
    assert_close(network.loss(output, labels, weights, Criterion()), expected)


def test_hrda_inference_averages_nine_detail_windows(hrda):
    network, scale, images = hrda
    total, count = torch.zeros(2, 3, 32, 32), torch.zeros(32, 32)
    for y, x in np.ndindex(3, 3):
        area = np.s_[..., 8 * y : 8 * y + 16, 8 * x : 8 * x + 16]
        total[area] += scale(images[..., 32 * y : 32 * y + 64, 32 * x : 32 * x + 64])[0]
        count[area] += 1
    context, attention = scale(up(images, 0.5))
    expected = up((1 - attention) * context) + up(attention) * total / count
    assert_close(network(images).logits, expected)


def test_sliding_inference_shifts_the_last_window_inside(hrda):
    network, _, _ = hrda
    frame = np.random.default_rng(0).integers(256, size=(64, 110, 3), dtype=np.uint8)
    images = torch.tensor(frame).permute(2, 0, 1)[None] / 255
    total, count = torch.zeros(1, 3, 64, 110), torch.zeros(110)
    for left in (0, 32, 46):
        total[..., left : left + 64] += up(network(images[..., left : left + 64]).logits, 4)
        count[left : left + 64] += 1
    model = TrainedModel(network, architecture(hrda=True), list("abc"), None, (64, 64))
    model.precision = "fp32"
    assert_close(model.logits(frame), total / count)


def in_released_layout(network):
    """The names in DAFormer's and HRDA's checkpoints."""
    names = {
        r"^encoder\.network": "backbone",
        r"patch_embed": "patch_embed1",
        r"stages\.(\d)\.downsample": lambda m: f"patch_embed{int(m[1]) + 1}",
        r"stages\.(\d)\.blocks": lambda m: f"block{int(m[1]) + 1}",
        r"stages\.(\d)\.norm": lambda m: f"norm{int(m[1]) + 1}",
        r"dwconv": "dwconv.dwconv",
        r"^head": "decode_head.head" if hasattr(network, "attention") else "decode_head",
        r"^attention": "decode_head.scale_attention",
        r"fusion\.project\.(\d)": r"embed_layers.\1.proj",
        r"(branches\.\d)\.0": r"\1.depthwise_conv",
        r"(branches\.\d)\.1": r"\1.pointwise_conv",
        r"fusion\.branches": "fuse_layer.aspp_modules",
        r"fusion(\.fuse)?": "fuse_layer",
        r"classifier": "conv_seg",
    }
    return rename(network.state_dict(), names)


@pytest.mark.parametrize("is_hrda", [False, True])
def test_daformer_and_hrda_checkpoints_load_as_their_student(tmp_path, is_hrda):
    network = build_network(architecture(encoder="mit_b0", hrda=is_hrda), 19)
    student = in_released_layout(network)
    assert "backbone.block4.1.mlp.dwconv.dwconv.bias" in student
    assert any(key.endswith("fuse_layer.aspp_modules.3.pointwise_conv.bn.bias") for key in student)
    tensors = {f"module.model.{key}": value for key, value in student.items()}
    tensors |= {f"module.ema_model.{key}": value + 1 for key, value in student.items()}
    torch.save({"meta": {"iter": 40000}, "state_dict": tensors}, tmp_path / "latest.pth")
    model = api.load_model(tmp_path / "latest.pth")
    assert_close(model.network.state_dict(), network.state_dict())
    assert model.classes == CITYSCAPES_CLASSES
    assert model.window == ((1024, 1024) if is_hrda else None)

    del tensors["module.model.backbone.norm2.bias"]
    torch.save(tensors, tmp_path / "short.pth")
    with pytest.raises(InputError, match="tensors matched") as caught:
        api.load_model(tmp_path / "short.pth")
    matched, total = map(int, re.search(r"(\d+) of (\d+) tensors", str(caught.value)).groups())
    assert matched == total - 1


def test_dtst_checkpoint_matches_torchvisions_resnet_without_epsilon(tmp_path):
    torch.manual_seed(0)
    peer = torchvision.models.resnet101(
        replace_stride_with_dilation=[False, True, True],
        norm_layer=lambda width: torchvision.ops.FrozenBatchNorm2d(width, eps=0),
    )
    for name, buffer in peer.named_buffers():
        if name.endswith(("running_var", "weight")):
            buffer.uniform_(*((1e-6, 1e-4) if name.endswith("var") else (1e-3, 5e-3)))
    branches = torch.nn.ModuleList(torch.nn.Conv2d(2048, 16, 3, 1, d, d) for d in (6, 12, 18, 24))
    backbone = {f"module.backbone.{k}": v for k, v in peer.state_dict().items() if "fc." not in k}
    classifier = {f"conv2d_list.{k}": v for k, v in branches.state_dict().items()}
    content = {"feature_extractor": backbone, "classifier": classifier, "iteration": 1}
    torch.save(content, tmp_path / "synthia.pth")

    model, images = api.load_model(tmp_path / "synthia.pth"), torch.rand(1, 3, 64, 64)
    features = torch.nn.Sequential(*list(peer.children())[:-2])(
        Segmenter.normalise(model.network, images)
    )
    logits = model.network(images).logits
    assert_close(
        logits[:, [k for k in range(19) if k not in (9, 14, 16)]],
        sum(b(features) for b in branches),
    )
    assert (logits[:, [9, 14, 16]] < -100).all()
    assert model.architecture.align_corners


def test_file_that_is_no_model_is_refused(tmp_path):
    save_file({"x": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="0 of its 1 tensors matched"):
        api.load_model(tmp_path / "other.safetensors")
