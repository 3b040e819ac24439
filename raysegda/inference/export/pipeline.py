"""The graph around the network, from an image's own pixels to its mask.

It is `TrainedModel.segment` in ONNX's operators, with every size worked out when it runs.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from raysegda.data.images import Box
from raysegda.inference.export.builder import FLOAT, UINT8, Builder, Value
from raysegda.inference.export.framing import IMAGE, frame_of, image_size
from raysegda.inference.export.header import Header
from raysegda.inference.export.resizing import resized, size_of, upsampled_argmax

MASK, PROBABILITIES = "mask", "probabilities"
LOGITS = "logits"  # 1×K×h×w, inside the graph


def whole(network: onnx.ModelProto, header: Header) -> onnx.ModelProto:
    op, corners = Builder("step"), header.align_corners

    def logits_of(images: Value) -> Value:
        images.named(network.graph.input[0].name)
        op.nodes += network.graph.node
        op.constants += network.graph.initializer
        return op.value(network.graph.output[0].name)

    def of_crop(crop: Value) -> Value:
        return resized(op, logits_of(crop), size_of(op, crop), corners)

    frame, window, classes = frame_of(op, header), header.window, len(header.classes)
    logits = _in_windows(op, frame, window, classes, of_crop) if window else logits_of(frame)
    upsampled_argmax(op, logits.named(LOGITS), image_size(op), corners).named(MASK)
    mask = helper.make_tensor_value_info(MASK, UINT8, [1, "height", "width"])
    model = _model(op, mask, network, header)
    helper.set_model_props(model, header.as_metadata())
    return model


def until_the_network(network: onnx.ModelProto, header: Header) -> onnx.ModelProto:
    """Gives the frame, which the network sees whole or in windows."""
    op = Builder("step")
    frame = helper.make_tensor_value_info(frame_of(op, header).name, FLOAT, [None] * 4)
    return _model(op, frame, network, header)


def with_probabilities(content: bytes, header: Header) -> bytes:
    """With a second output. The file has none, as a runtime would compute it for everyone."""
    model, op = onnx.load_from_string(content), Builder(PROBABILITIES)
    logits = resized(op, op.value(LOGITS), image_size(op), header.align_corners)
    op.Softmax(logits, axis=1).named(PROBABILITIES)
    model.graph.node.extend(op.nodes)
    model.graph.initializer.extend(op.constants)
    model.graph.output.append(helper.make_tensor_value_info(PROBABILITIES, FLOAT, [None] * 4))
    return model.SerializeToString()


def _model(
    op: Builder, output: onnx.ValueInfoProto, network: onnx.ModelProto, header: Header
) -> onnx.ModelProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(header.intake.dtype))
    image = helper.make_tensor_value_info(IMAGE, kind, [1, "height", "width", header.intake.count])
    graph = helper.make_graph(op.nodes, "segment", [image], [output], op.constants)
    versions = {"opset_imports": network.opset_import, "ir_version": network.ir_version}
    return helper.make_model(graph, producer_name="raysegda", **versions)


def _in_windows(
    op: Builder, frame: Value, window: Box, classes: int, of_crop: Callable[[Value], Value]
) -> Value:
    """The mean over windows that overlap by half. One is in memory at a time."""

    def along(maps: Value, axis: int, side: int, of_piece: Callable[[Value], Value]) -> Value:
        length = op.Shape(maps)[axis]
        last = op.Max(length - side, 0)
        starts = op.Min(op.Range(0, last + side // 2, side // 2), last)

        def placed(index: Value) -> Value:
            start = op.Reshape(starts[index], [1])
            piece = of_piece(op.Slice(maps, start, start + side, [axis]))
            return op.Pad(piece, op.Concat(start, op.Sub(last, start), axis=0), None, [axis])

        offsets = op.Range(0, length, 1) - op.Unsqueeze(starts, [1])
        inside = op.And(op.GreaterOrEqual(offsets, 0), op.Less(offsets, side)).to(FLOAT)
        cover = op.Reshape(op.ReduceSum(inside, [0]), [-1, 1] if axis == 2 else [-1])
        shape = op.Concat([1, classes], size_of(op, maps), axis=0)
        return op.summed(op.Size(starts), op.ConstantOfShape(shape), placed) / cover

    return along(frame, 2, window[1], lambda rows: along(rows, 3, window[0], of_crop))
