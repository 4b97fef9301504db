"""An ONNX graph with its weights in 8 bits.

Weights alone are turned back into floats as the file is loaded, so it runs in any runtime and exactly as fast as
before. A transformer can also multiply in 8 bits, which is faster. Convolutions do not: small convolutional networks
lose too much accuracy that way.
"""

import math
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

_LEAST_INPUTS = 32  # of a channel. With fewer, as in a depthwise convolution, rounding costs much and saves little.
_KEPT_EXACT = "inverse_kernel"  # the out-of-distribution detector takes small differences of its large values
_HIGHEST = 127
_HIGHEST_IN_PRODUCTS = 63  # processors without VNNI add two products in 16 bits, which 8-bit weights could overflow
_CONSTANTS = {
    "int8/last_axis": np.array([-1]),
    "int8/least": np.array(1e-12, np.float32),
    "int8/step": np.array(1 / _HIGHEST, np.float32),
    "int8/zero": np.array(128, np.uint8),
}


def has_token_products(graph: onnx.ModelProto) -> bool:
    """Return whether the graph has layers that `quantised` can make multiply in 8 bits."""
    weights = {each.name for each in graph.graph.initializer}
    tokens = _token_tensors(graph)
    return any(_is_token_product(node, tokens) and node.input[1] in weights for node in graph.graph.node)


def quantised(original: onnx.ModelProto, *, products: bool) -> onnx.ModelProto:
    """Return the graph with 8-bit weights, and a scale for each output channel.

    With `products`, a transformer's linear layers also round their input to 8 bits, each token by its own range.
    So an image's answer does not depend on the others in its batch.
    """
    model = deepcopy(original)
    graph, tokens = model.graph, _token_tensors(original)
    stored = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    nodes: list[onnx.NodeProto] = []
    done: set[str] = set()  # a model that averages over views uses each weight several times
    for node in original.graph.node:
        axis = _output_axis(node)
        weight = None if axis is None else stored.get(node.input[1])
        if axis is None or weight is None or not _is_worth_rounding(weight, axis):
            nodes.append(node)
            continue
        is_product = products and _is_token_product(node, tokens)
        name = f"{weight.name}/{'product' if is_product else 'restored'}"
        if name not in done:
            integers, scales = _rounded(
                numpy_helper.to_array(weight), axis, _HIGHEST_IN_PRODUCTS if is_product else _HIGHEST
            )
            graph.initializer.append(numpy_helper.from_array(integers, f"{name}/integers"))
            graph.initializer.append(
                numpy_helper.from_array(scales.ravel() if is_product else scales, f"{name}/scales")
            )
            nodes += [] if is_product else _restoring(name)
            done.add(name)
        nodes += _integer_product(node, name) if is_product else [_with_weight(node, name)]

    if products:
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in _CONSTANTS.items())
    used = {name for node in nodes for name in node.input}
    for unused in [each for each in graph.initializer if each.name not in used]:
        graph.initializer.remove(unused)
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _token_tensors(graph: onnx.ModelProto) -> set[str]:
    """Return the names of the tensors of (images, tokens, channels). A head's have two dimensions, and maps four."""
    return {each.name for each in graph.graph.value_info if len(each.type.tensor_type.shape.dim) == 3}


def _is_token_product(node: onnx.NodeProto, tokens: set[str]) -> bool:
    return node.op_type == "MatMul" and node.input[0] in tokens


def _output_axis(node: onnx.NodeProto) -> int | None:
    """Return the axis of a layer's weight that runs over its output channels, or None if it is not such a layer."""
    if node.op_type == "Gemm":
        return 0 if any(each.name == "transB" and each.i for each in node.attribute) else -1
    return {"Conv": 0, "MatMul": -1}.get(node.op_type)


def _is_worth_rounding(weight: onnx.TensorProto, axis: int) -> bool:
    return _KEPT_EXACT not in weight.name and math.prod(weight.dims) >= _LEAST_INPUTS * weight.dims[axis]


def _rounded(weight: np.ndarray, axis: int, highest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return integers up to `highest` in size, and the scales that they are to be multiplied by."""
    others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
    scales = (np.abs(weight).max(axis=others, keepdims=True) / highest).clip(min=np.finfo(np.float32).tiny)
    return np.round(weight / scales).astype(np.int8), scales


def _restoring(name: str) -> list[onnx.NodeProto]:
    """Cast and Mul are folded into a constant on loading, where DequantizeLinear would run for every image."""
    return [
        helper.make_node("Cast", [f"{name}/integers"], [f"{name}/floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}/floats", f"{name}/scales"], [name]),
    ]


def _with_weight(node: onnx.NodeProto, weight: str) -> onnx.NodeProto:
    layer = deepcopy(node)
    layer.input[1] = weight
    return layer


def _integer_product(node: onnx.NodeProto, weight: str) -> list[onnx.NodeProto]:
    """Return nodes that scale each token to at most 1, multiply it in 8 bits, and scale the result back."""
    tokens, name = node.input[0], node.output[0]
    return [
        helper.make_node("Abs", [tokens], [f"{name}/sizes"]),
        helper.make_node("ReduceMax", [f"{name}/sizes", "int8/last_axis"], [f"{name}/largest"]),
        helper.make_node("Add", [f"{name}/largest", "int8/least"], [f"{name}/range"]),
        helper.make_node("Div", [tokens, f"{name}/range"], [f"{name}/unit"]),
        helper.make_node("QuantizeLinear", [f"{name}/unit", "int8/step", "int8/zero"], [f"{name}/input"]),
        # ONNX Runtime fuses these four into one kernel.
        helper.make_node("MatMulInteger", [f"{name}/input", f"{weight}/integers", "int8/zero"], [f"{name}/sums"]),
        helper.make_node("Cast", [f"{name}/sums"], [f"{name}/floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["int8/step", f"{weight}/scales"], [f"{name}/both_scales"]),
        helper.make_node("Mul", [f"{name}/floats", f"{name}/both_scales"], [f"{name}/scaled"]),
        helper.make_node("Mul", [f"{name}/scaled", f"{name}/range"], [name]),
    ]
