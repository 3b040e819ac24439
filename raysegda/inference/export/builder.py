"""Writing ONNX nodes as Python expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

DOUBLE, FLOAT = TensorProto.DOUBLE, TensorProto.FLOAT
INT64, UINT8 = TensorProto.INT64, TensorProto.UINT8


@dataclass(frozen=True)
class Value:
    op: Builder
    name: str

    def __add__(self, other: Any) -> Value:
        return self.op.Add(self, other)

    def __sub__(self, other: Any) -> Value:
        return self.op.Sub(self, other)

    def __mul__(self, other: Any) -> Value:
        return self.op.Mul(self, other)

    def __truediv__(self, other: Any) -> Value:
        """Rounds integers towards zero."""
        return self.op.Div(self, other)

    def __getitem__(self, index: Any) -> Value:
        return self.op.Gather(self, index)

    def to(self, kind: int) -> Value:
        return self.op.Cast(self, to=kind)

    def named(self, name: str) -> Value:
        self.op.nodes.append(helper.make_node("Identity", [self.name], [name]))
        return Value(self.op, name)


class Builder:
    """`op.Relu(x)` adds a node. Arrays and numbers become constants, Python's floats as float32."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names: Iterator[str] = (f"{prefix}{number}" for number in count())

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        def add(*inputs: Any, **attributes: Any) -> Value:
            names, result = list(map(self._name_of, inputs)), next(self._names)
            self.nodes.append(helper.make_node(kind, names, [result], result, **attributes))
            return Value(self, result)

        return add

    def value(self, name: str) -> Value:
        return Value(self, name)

    def constant(self, content: Any) -> Value:
        array = np.asarray(content)
        if array.dtype == np.float64 and not isinstance(content, np.generic):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, next(self._names)))
        return Value(self, self.constants[-1].name)

    def _name_of(self, given: Any) -> str:
        if given is None:
            return ""
        return (given if isinstance(given, Value) else self.constant(given)).name

    def summed(self, times: Value, start: Value, term: Callable[[Value], Value]) -> Value:
        """A loop that adds `term(0)`, `term(1)` and so on to `start`."""
        outer, self.nodes = self.nodes, []
        index, go_on, total = (self.value(next(self._names)) for _ in range(3))
        results = self.Identity(go_on), total + term(index)
        kinds = [(INT64, []), (TensorProto.BOOL, []), (FLOAT, [None] * 4)]
        inputs, outputs = (
            [helper.make_tensor_value_info(v.name, *k) for v, k in zip(values, own, strict=True)]
            for values, own in [((index, go_on, total), kinds), (results, kinds[1:])]
        )
        body, self.nodes = helper.make_graph(self.nodes, "loop", inputs, outputs), outer
        return self.Loop(times, True, start, body=body)


def rewrite(graph: GraphProto, op: Builder, visit: Callable[[NodeProto], Value | None]) -> None:
    """Shows `visit` each node. What it returns replaces the node; what it adds comes before it."""
    for node in graph.node:
        if result := visit(node):
            result.named(node.output[0])
        else:
            op.nodes.append(node)
    _replace(graph.node, op.nodes)
    graph.initializer.extend(op.constants)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def _replace(field: Any, items: Sequence[Any]) -> None:
    stale = len(field)
    field.extend(items)
    del field[:stale]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {given.name: onnx.helper.get_attribute_value(given) for given in node.attribute}
