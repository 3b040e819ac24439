"""A torch network as an ONNX graph, from images of any size in [0, 1] to logits."""

import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from onnxscript import opset20
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from torch import Tensor, nn

from raysegda.errors import InputError
from raysegda.inference.export.builder import FLOAT, INT64, Builder, Value, attributes, rewrite
from raysegda.models.layers import OneDnnLinear
from raysegda.models.segmenter import Segmenter

OPSET = 20
# Height and width. No stride divides them, and no map of them is down to one pixel.
op: Any = opset20  # Its annotations leave out the plain numbers that it takes.
EXAMPLE_SIZE = 421, 555


class _Logits(nn.Module):
    def __init__(self, network: Segmenter) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


def traced(network: Segmenter) -> onnx.ModelProto:
    example = network.mean.new_zeros(1, network.mean.shape[1], *EXAMPLE_SIZE)
    free = torch.export.Dim.AUTO
    try:
        with _plain_layers(network), _always_padding(network), _quiet(), torch.no_grad():
            program = torch.onnx.export(
                _Logits(network).eval(),
                (example,),
                dynamic_shapes=({2: free, 3: free},),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot export this network ({cause}). "
            "`raysegda distill` trains one that it can export."
        ) from error
    assert program is not None
    model = program.model_proto
    # The shapes may be the example's. The notes are stack traces, with this machine's paths.
    del model.graph.value_info[:], model.graph.metadata_props[:]
    for part in (*model.graph.node, *model.graph.initializer):
        del part.metadata_props[:]
    op = Builder("resize")
    rewrite(model.graph, op, lambda node: _antialiased(op, node))
    return model


def _round(size: Any, digits: None = None) -> Any:
    return op.Cast(op.Round(size), to=INT64)


def _floor_divide(size: Any, divisor: Any) -> Any:
    """The exporter's own rounds towards zero, which breaks `-(-size // divisor)` without a word."""
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """In fewer steps than the exporter's own, which also scales and reshapes the keys."""
    if attn_mask is not None or is_causal or enable_gqa or len(key.shape) != 4:
        options = attn_mask, dropout_p, is_causal, scale, enable_gqa
        return aten_scaled_dot_product_attention(query, key, value, *options)
    factor = op.Constant(value_float=query.shape[-1] ** -0.5 if scale is None else scale)
    scores = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _adaptive_pool(maps: Any, output_size: Sequence[int]) -> Any:
    """As two matrix products. The exporter's own fits the example's size alone."""

    def means(axis: int, cells: int) -> Any:
        length = op.Squeeze(op.Shape(maps, start=axis, end=axis + 1))
        places = op.Mul(op.Range(0, length, 1), cells)
        starts = op.Mul(op.Unsqueeze(op.Range(0, cells, 1), [1]), length)
        inside = op.And(
            op.Greater(op.Add(places, cells), starts), op.Less(places, op.Add(starts, length))
        )
        weights = op.Cast(inside, to=FLOAT)
        return op.Div(weights, op.ReduceSum(weights, [1]))

    rows, columns = means(2, output_size[0]), means(3, output_size[1])
    return op.MatMul(op.MatMul(rows, maps), op.Transpose(columns))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten._adaptive_avg_pool2d.default: _adaptive_pool,
    round: _round,
    operator.floordiv: _floor_divide,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}


@contextmanager
def _plain_layers(network: nn.Module) -> Iterator[None]:
    layers = [layer for layer in network.modules() if type(layer) is OneDnnLinear]
    for layer in layers:
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = OneDnnLinear


def _pad_image(layer: Any, pixels: Tensor, height: int, width: int) -> Tensor:
    rows, columns = layer.patch_size
    return F.pad(
        pixels, (0, (columns - width % columns) % columns, 0, (rows - height % rows) % rows)
    )


def _pad_tokens(layer: Any, tokens: Tensor, height: int, width: int) -> Tensor:
    return F.pad(tokens, (0, 0, 0, width % 2, 0, height % 2))


SWIN_PADDING = {"SwinPatchEmbeddings": _pad_image, "SwinPatchMerging": _pad_tokens}


@contextmanager
def _always_padding(network: nn.Module) -> Iterator[None]:
    """transformers' Swin asks whether it must pad, and a trace would keep the example's answer."""
    layers: list[Any] = [own for own in network.modules() if type(own).__name__ in SWIN_PADDING]
    for layer in layers:
        layer.maybe_pad = partial(SWIN_PADDING[type(layer).__name__], layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.maybe_pad


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's advice is for a network's author, and the result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _antialiased(op: Builder, node: onnx.NodeProto) -> Value | None:
    """An antialiased resize as two matrix products, as some runtimes ignore that attribute."""
    given = attributes(node)
    if node.op_type != "Resize" or not given.get("antialias") or len(node.input) < 4:
        return None
    maps, sizes = op.value(node.input[0]), op.value(node.input[3])
    rows, columns = (
        _filter(op, op.Shape(maps)[axis], sizes[axis], given["mode"] == b"cubic") for axis in (2, 3)
    )
    return op.MatMul(op.MatMul(rows, maps), op.Transpose(columns))


def _filter(op: Builder, length: Value, target: Value, cubic: bool) -> Value:
    """Pillow's and torch's weights, as a matrix of `target` rows and `length` columns."""
    length, target = length.to(FLOAT), target.to(FLOAT)
    step = length / target
    centres = op.Unsqueeze(op.Range(0.5, target, 1.0) * step, [1])
    x = op.Abs(op.Range(0.5, length, 1.0) - centres) / op.Max(step, 1.0)
    if cubic:  # Keys' kernel with a = -0.5
        near, far = (x * 1.5 - 2.5) * x * x + 1.0, ((x * -0.5 + 2.5) * x - 4.0) * x + 2.0
        weights = op.Where(op.Less(x, 1.0), near, op.Where(op.Less(x, 2.0), far, 0.0))
    else:
        weights = op.Relu(op.Sub(1.0, x))
    return weights / op.ReduceSum(weights, [1])
