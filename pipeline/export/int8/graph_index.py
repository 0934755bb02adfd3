"""Queries on an ONNX graph: producers, consumers, constants, attributes and shapes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

FloatArray = NDArray[np.float32]


class GraphIndex:
    """A graph's initializers, producer nodes and consumer nodes, by tensor name."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._initializers = {initializer.name: initializer for initializer in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.consumers[name].append(node)

    def is_constant(self, tensor_name: str) -> bool:
        return tensor_name in self._initializers

    def get_constant(self, tensor_name: str) -> NDArray[Any]:
        return onnx.numpy_helper.to_array(self._initializers[tensor_name])

    def get_sole_consumer(self, tensor_name: str, op_type: str) -> NodeProto | None:
        """Return the tensor's consumer if it has exactly one, and that one is of `op_type`."""
        consumers = self.consumers[tensor_name]
        if len(consumers) == 1 and consumers[0].op_type == op_type:
            return consumers[0]
        return None

    def get_fused_output_name(self, node: NodeProto) -> str:
        """Return the output of the ReLU that is the node's sole consumer, or else the node's."""
        last_node = self.get_sole_consumer(node.output[0], "Relu") or node
        return str(last_node.output[0])


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            return onnx.helper.get_attribute_value(attribute)
    return default


def infer_tensor_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Return each intermediate tensor's shape without the batch axis. Unknown sizes are 0."""
    shapes = {}
    for value_info in onnx.shape_inference.infer_shapes(model).graph.value_info:
        dimensions = value_info.type.tensor_type.shape.dim[1:]
        shapes[value_info.name] = tuple(dimension.dim_value for dimension in dimensions)
    return shapes


def select_required_nodes(
    output_names: Iterable[str], nodes: Sequence[NodeProto]
) -> list[NodeProto]:
    """Return those of the topologically sorted `nodes` on which `output_names` depend."""
    required_names = set(output_names)
    required_nodes = []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            required_nodes.append(node)
    return required_nodes[::-1]


def collect_input_names(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.input}
