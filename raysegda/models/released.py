"""The checkpoints that DAFormer, HRDA, MIC and DT-ST released, in our layout."""

from pathlib import Path

import torch
from torch import Tensor

from raysegda.config.benchmarks import CITYSCAPES_CLASSES, NOT_IN_SYNTHIA
from raysegda.config.migration import ADDED
from raysegda.config.schema import Architecture
from raysegda.errors import InputError
from raysegda.models.encoders.mit import MIT, in_timm_layout
from raysegda.models.encoders.vgg import VGG
from raysegda.models.stored import StoredModel
from raysegda.models.weights import Tensors, read_tensors, rename

NORM_EPSILON = 1e-5
NEVER = -100.0  # the logit of a class that a checkpoint does not have
DILATIONS = [6, 12, 18, 24]
# One box that gives the published sizes of both Cityscapes (1024×512) and Dark Zurich (960×540).
FRAME, HRDA_FRAME, DTST_FRAME = (1024, 540), (2048, 1080), (1536, 768)

MMSEG_NAMES = {
    r"^decode_head\.scale_attention\.": "attention.",
    r"^decode_head\.(head\.)?": "head.",
    r"(embed_layers|linear_c)\.(\d)\.proj": r"fusion.project.\2",
    r"fuse_layer\.aspp_modules": "fusion.branches",
    r"fuse_layer\.bottleneck": "fusion.bottleneck",
    r"fuse_layer|linear_fuse": "fusion.fuse",
    r"depthwise_conv": "0",
    r"pointwise_conv": "1",
    r"conv_seg|linear_pred": "classifier",
    r"aspp_modules\.(\d)\.conv": r"branches.\1",
    r"^backbone\.stem\.7": "backbone.bn1",
    r"^backbone\.stem": "backbone.conv1",
    r"^backbone": "encoder.network",
}
DTST_NAMES = {
    r"^feature_extractor\.(module\.)?backbone": "encoder.network",
    r"^classifier\.(module\.)?conv2d_list": "head.branches",
}


def read_released(path: Path) -> StoredModel:
    found = read_tensors(path)
    # Training checkpoints also hold the teacher and the ImageNet encoder.
    student = _below(found, "model.") or found
    dtst = bool(_below(found, "feature_extractor."))
    if dtst:
        networks = {k: v for k, v in found.items() if k.startswith(("feature_ext", "classifier."))}
        tensors = _with_epsilon(rename(networks, DTST_NAMES))
    else:
        tensors = _from_mmseg(student)
    last = tensors.get("head.classifier.bias", tensors.get("head.branches.0.bias"))
    if last is None or not _below(tensors, "encoder."):
        raise InputError(
            f"{path} is not a raysegda model or a checkpoint of DAFormer, HRDA, MIC or DT-ST: "
            f"0 of its {len(found)} tensors matched (the first is {next(iter(found), 'missing')}). "
            "An encoder's weights go in model.pretrained. Another library's model is given as its "
            "folder, or as a .yaml file with `factory: module:name` and `weights: FILE`."
        )
    unscored: tuple[str, ...] = ()
    if len(last) == len(CITYSCAPES_CLASSES) - len(NOT_IN_SYNTHIA) and dtst:
        unscored = NOT_IN_SYNTHIA
        tensors |= {f"head.{k}": _widen(v) for k, v in _below(tensors, "head.").items()}
    elif len(last) != len(CITYSCAPES_CLASSES):
        raise InputError(
            f"{path} has {len(last)} classes and does not name them. "
            "Only checkpoints with the Cityscapes classes can be imported."
        )
    architecture = _architecture(tensors, dtst)
    frame = DTST_FRAME if dtst else HRDA_FRAME if architecture.hrda else FRAME
    window = (1024, 1024) if architecture.hrda else None
    return StoredModel(
        architecture, tensors, CITYSCAPES_CLASSES, frame, window, unscored, frozen_norm=dtst
    )


def _below(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}


def _from_mmseg(tensors: Tensors) -> Tensors:
    if (
        "decode_head.linear_pred.bias" in tensors
        or "decode_head.aspp_modules.0.conv.bias" in tensors
    ):
        # These heads inherit a classifier that they never use.
        tensors = {key: value for key, value in tensors.items() if ".conv_seg." not in key}
    backbone = in_timm_layout(_below(tensors, "backbone."))
    head = {key: value for key, value in tensors.items() if key.startswith("decode_head.")}
    return rename({f"backbone.{key}": value for key, value in backbone.items()} | head, MMSEG_NAMES)


def _with_epsilon(tensors: Tensors) -> Tensors:
    """DT-ST's frozen BatchNorm has no epsilon. Scaling the weight cancels ours exactly."""
    for key, variance in list(tensors.items()):
        weight = key.replace("running_var", "weight")
        if key.endswith("running_var") and weight in tensors:
            tensors[weight] = tensors[weight] * (1 + NORM_EPSILON / variance).sqrt()
    return tensors


def _widen(rows: Tensor) -> Tensor:
    """From SYNTHIA's 16 outputs to the 19 that its dataset lists."""
    wide = rows.new_full((len(CITYSCAPES_CLASSES), *rows.shape[1:]), NEVER if rows.ndim == 1 else 0)
    wide[torch.tensor([name not in NOT_IN_SYNTHIA for name in CITYSCAPES_CLASSES])] = rows
    return wide


def _architecture(tensors: Tensors, dtst: bool) -> Architecture:
    branches = sum(f"head.branches.{index}.bias" in tensors for index in range(len(DILATIONS)))
    fused = "mlp" if "head.fusion.fuse.bn.bias" in tensors else "daformer"
    projection = tensors.get("head.fusion.project.0.bias")
    return Architecture.model_validate(
        ADDED["model"]
        | {
            "encoder": _encoder_name(_below(tensors, "encoder.network.")),
            "head": "deeplabv2" if branches else fused,
            "width": 256 if projection is None else len(projection),
            "dilations": DILATIONS[: branches or None],
            "align_corners": dtst,
            "hrda": bool(_below(tensors, "attention.")),
        }
    )


def _encoder_name(tensors: Tensors) -> str:
    if "0.weight" in tensors:
        return VGG
    if "patch_embed.proj.bias" not in tensors:
        return "resnet101c.gluon_in1k" if "conv1.0.weight" in tensors else "resnet101.tv_in1k"
    width = len(tensors["patch_embed.proj.bias"])
    depth = sum(key.startswith("stages.2.") and key.endswith("norm1.bias") for key in tensors)
    # The nearest, so that a misfit is reported with the count of tensors that matched.
    return min(MIT, key=lambda name: abs(MIT[name][0][0] - width) + abs(MIT[name][1][2] - depth))
