"""8-bit matrix products and convolutions, with ranges that are measured on the user's images."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from raysegda.inference.export.builder import Builder, Value, attributes, rewrite
from raysegda.inference.export.runtimes import OnnxRuntime

# Narrower layers gain little, and hold the classes' scores or the finest detail.
MIN_CHANNELS = 64
# Seven bits: without VNNI, x86 adds pairs of 8-bit products in 16 bits, which would overflow.
MAX_WEIGHT = 63
TINY = 1e-8


def quantised(network: onnx.ModelProto, frames: Iterable[np.ndarray]) -> onnx.ModelProto:
    """In the QDQ form, which runtimes fuse into integer kernels. `frames` are its inputs."""
    network = deepcopy(network)
    quantiser = _Quantiser(network)
    quantiser.calibrate(frames)
    rewrite(network.graph, quantiser.op, quantiser.visit)
    return network


class _Quantiser:
    def __init__(self, network: onnx.ModelProto) -> None:
        self.network, self.op = network, Builder("int8_")
        nodes = network.graph.node
        self.weights = {tensor.name: tensor for tensor in network.graph.initializer}
        self.makers = {name: node for node in nodes for name in node.output}
        self.uses = Counter(name for node in nodes for name in node.input)
        self.layers = {node.output[0]: node for node in nodes if self._is_wide(node)}
        # An integer convolution both takes and gives 8 bits. A ReLU after it is part of it.
        relus = {n.input[0]: n.output[0] for n in nodes if n.op_type == "Relu"}
        self.maps: dict[str, Value | None] = {}
        for name, node in self.layers.items():
            if node.op_type == "Conv":
                result = relus.get(name, name) if self.uses[name] == 1 else name
                self.maps |= {node.input[0]: None, result: None}
        softened = {node.input[0] for node in nodes if node.op_type == "Softmax"}
        products = (n for n in nodes if n.op_type == "MatMul" and n.output[0] not in self.layers)
        # Queries times keys. The softmax's own result stays float: 8 bits lose its small shares.
        self.scores = {n.output[0]: n for n in products if n.output[0] in softened}
        self.ranges: dict[str, np.ndarray] = {}  # frames × (lowest, highest) × channels

    def _is_wide(self, node: NodeProto) -> bool:
        if node.op_type not in ("MatMul", "Conv") or node.input[1] not in self.weights:
            return False
        shape = self.weights[node.input[1]].dims
        is_plain = len(shape) == 2 or (node.op_type == "Conv" and attributes(node)["group"] == 1)
        return is_plain and min(shape[:2]) >= MIN_CHANNELS

    def calibrate(self, frames: Iterable[np.ndarray]) -> None:
        op, probe = Builder("range"), deepcopy(self.network)
        whole = [*self.maps, *(name for node in self.scores.values() for name in node.input)]
        rows = {name: op.Reshape(op.value(name), [-1, 1]) for name in whole}
        for name, node in self.layers.items():
            if node.op_type == "MatMul":
                rows[f"{name}:input"] = op.Flatten(op.value(node.input[0]), axis=-1)
        ends = [
            op.Concat(op.ReduceMin(x, [0]), op.ReduceMax(x, [0]), axis=0).name
            for x in rows.values()
        ]
        probe.graph.node.extend(op.nodes)
        probe.graph.initializer.extend(op.constants)
        probe.graph.output.extend(map(helper.make_empty_tensor_value_info, ends))
        run = OnnxRuntime(probe.SerializeToString())
        measured = zip(*(run(frame)[1:] for frame in frames), strict=True)
        self.ranges = dict(zip(rows, map(np.stack, measured), strict=True))

    def visit(self, node: NodeProto) -> Value | None:
        op, name = self.op, node.output[0]
        if name in self.layers and node.op_type == "MatMul":
            return self._product(node)
        if name in self.scores:
            query, key = node.input
            return op.MatMul(self._signed(query, 127), self._signed(key, MAX_WEIGHT))
        for index, given in enumerate(node.input):
            if given in self.maps:
                rounded = self.maps[given] or self._rounded(op.value(given), self.ranges[given])
                self.maps[given], node.input[index] = rounded, rounded.name
        if name in self.layers:
            node.input[1] = self._rounded_weight(self._array(node.input[1]), 0).name
        return None

    def _product(self, node: NodeProto) -> Value:
        """SmoothQuant (Xiao et al., 2023). In a transformer a few channels are far larger than the
        rest, and would take the whole range. So half of each one's size moves into the weights.
        """
        weight, ranges = self._array(node.input[1]), self.ranges[f"{node.output[0]}:input"]
        sizes = np.abs(ranges).max(1).mean(0), np.abs(weight).max(1)
        # Floors, so that a channel which is idle on these images is not blown up for others.
        inputs, weights = (np.maximum(size, np.median(size) / 10 + TINY) for size in sizes)
        divisor = np.sqrt(inputs / weights)
        tokens = self._rounded(self._divided(node.input[0], divisor), ranges / divisor)
        return self.op.MatMul(tokens, self._rounded_weight(weight * divisor[:, None], 1))

    def _divided(self, name: str, divisor: np.ndarray) -> Value:
        """A LayerNorm that nothing else reads does it for nothing."""
        maker = self.makers.get(name)
        own = maker and maker.op_type == "LayerNormalization" and self.uses[name] == 1
        if not (maker and own and all(given in self.weights for given in maker.input[1:])):
            return self.op.value(name) * (1 / divisor)
        maker.input[1:] = [self.op.constant(self._array(n) / divisor).name for n in maker.input[1:]]
        return self.op.value(name)

    def _rounded(self, values: Value, ranges: np.ndarray) -> Value:
        """To the range of the average frame, so that one odd frame does not widen it."""
        low, high = min(ranges[:, 0].min(1).mean(), 0), max(ranges[:, 1].max(1).mean(), 0)
        step = np.float32((high - low) / 255 + TINY)
        grid = step, np.uint8(round(-low / step))
        return self.op.DequantizeLinear(self.op.QuantizeLinear(values, *grid), *grid)

    def _signed(self, name: str, top: int) -> Value:
        grid = np.float32(np.abs(self.ranges[name]).max() / top + TINY), np.int8(0)
        return self.op.DequantizeLinear(self.op.QuantizeLinear(self.op.value(name), *grid), *grid)

    def _rounded_weight(self, weight: np.ndarray, axis: int) -> Value:
        """With a step for each output channel, which lie along `axis`."""
        others = tuple(k for k in range(weight.ndim) if k != axis)
        steps = np.abs(weight).max(others, keepdims=True) / MAX_WEIGHT + TINY
        whole, zeros = np.round(weight / steps).astype(np.int8), np.zeros(steps.size, np.int8)
        return self.op.DequantizeLinear(whole, steps.ravel(), zeros, axis=axis)

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.weights[name])
