"""The graph around the network, from an image's own pixels to its mask.

It is `TrainedModel.segment` in ONNX's operators, with every size worked out when it runs.
"""

import numpy as np
import onnx
from onnx import helper

from raysegda.inference.export.builder import FLOAT, UINT8, Builder, Value
from raysegda.inference.export.framing import frame_of, image_size, with_void
from raysegda.inference.export.header import Header
from raysegda.inference.export.resizing import resized, size_of, upsampled_argmax
from raysegda.inference.export.windows import LARGEST_WHOLE, in_tiles, in_windows

IMAGE, MASK, PROBABILITIES = "image", "mask", "probabilities"
# Inside the graph: 1×K×h×w, and the mask with a class even where there is no data.
LOGITS, CLASSES = "logits", "classes"


def whole(network: onnx.ModelProto, header: Header) -> onnx.ModelProto:
    op, corners, classes = Builder("step"), header.align_corners, len(header.classes)
    image, window = op.value(IMAGE), header.window

    def of_frame(frame: Value) -> Value:
        frame.named(network.graph.input[0].name)
        op.nodes += network.graph.node
        op.constants += network.graph.initializer
        return op.value(network.graph.output[0].name)

    def of_crop(crop: Value) -> Value:
        return resized(op, of_frame(crop), size_of(op, crop), corners)

    def logits_of(pixels: Value) -> Value:
        frame = frame_of(op, pixels, header)
        return in_windows(op, frame, window, classes, of_crop) if window else of_frame(frame)

    def of_tile(pixels: Value) -> Value:
        return _probabilities(op, logits_of(pixels), pixels, header)

    if _is_for_maps(header):
        blended = in_tiles(op, image, header.intake, classes, of_tile).named(PROBABILITIES)
        found = op.ArgMax(blended, axis=1, keepdims=0).to(UINT8)
    else:
        found = upsampled_argmax(op, logits_of(image).named(LOGITS), image_size(op, image), corners)
    with_void(op, found.named(CLASSES), image, header.intake).named(MASK)
    mask = helper.make_tensor_value_info(MASK, UINT8, [1, "height", "width"])
    model = _model(op, mask, network, header)
    helper.set_model_props(model, header.as_metadata())
    return model


def until_the_network(network: onnx.ModelProto, header: Header) -> onnx.ModelProto:
    """Gives the frame, which the network sees whole or in windows."""
    op = Builder("step")
    frame = frame_of(op, op.value(IMAGE), header)
    return _model(op, helper.make_tensor_value_info(frame.name, FLOAT, [None] * 4), network, header)


def with_probabilities(content: bytes, header: Header) -> bytes:
    """Gives every pixel's class and probabilities, and takes even a large map whole.

    The file has no such output, as a runtime would compute it for everyone.
    """
    model, op = onnx.load_from_string(content), Builder(PROBABILITIES)
    if _is_for_maps(header):
        (limit,) = (node for node in model.graph.node if LARGEST_WHOLE in node.output)
        limit.input[0] = op.constant(np.iinfo(np.int32).max).name
    else:
        _probabilities(op, op.value(LOGITS), op.value(IMAGE), header).named(PROBABILITIES)
    model.graph.node.extend(op.nodes)
    model.graph.initializer.extend(op.constants)
    model.graph.output[0].name = CLASSES
    model.graph.output.append(helper.make_tensor_value_info(PROBABILITIES, FLOAT, [None] * 4))
    return model.SerializeToString()


def _is_for_maps(header: Header) -> bool:
    return bool(header.intake.to_scale and header.intake.image_size)


def _probabilities(op: Builder, logits: Value, image: Value, header: Header) -> Value:
    return op.Softmax(resized(op, logits, image_size(op, image), header.align_corners), axis=1)


def _model(
    op: Builder, output: onnx.ValueInfoProto, network: onnx.ModelProto, header: Header
) -> onnx.ModelProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(header.intake.dtype))
    image = helper.make_tensor_value_info(IMAGE, kind, [1, "height", "width", header.intake.count])
    graph = helper.make_graph(op.nodes, "segment", [image], [output], op.constants)
    versions = {"opset_imports": network.opset_import, "ir_version": network.ir_version}
    return helper.make_model(graph, producer_name="raysegda", **versions)
