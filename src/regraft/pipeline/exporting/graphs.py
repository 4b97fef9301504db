"""A network as an ONNX graph, in one of two forms: for images of any size, or portable between runtimes."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnxscript import optimizer
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.networks.augment.views import as_images
from regraft.pipeline.exporting.portable import PortableNetwork
from regraft.tasks.whole_image.model import Model, Network

INPUT = "images"
_OPSET = 18  # the first whose Resize can antialias
_MOST_FOLDED = 2**26  # values of one constant


class _FromPixels(nn.Module):
    """The network with the resizing that the image reader does for `predict`."""

    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.network = deepcopy(network).cpu()
        self.names = names

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = F.interpolate(as_images(pixels), (self.network.size,) * 2, mode="bicubic", antialias=True)
        outputs = self.network(images.clamp(0, 1))
        return tuple(outputs[name] for name in self.names)


def output_names(model: Model[Any, Any]) -> list[str]:
    return [*model._task.output_names, "unfamiliar"]


def flexible_graph(model: Model[Any, Any]) -> onnx.ModelProto:
    """Return a graph that takes any number of uint8 images of any size, and also names the likeliest class."""
    size, free = model._network.size, torch.export.Dim.DYNAMIC
    example = torch.zeros(2, size + 3, size + 5, 3, dtype=torch.uint8)
    graph = _traced(_FromPixels(model._network, output_names(model)), model, example, ({0: free, 1: free, 2: free},))
    if model._task.likeliest_of:
        _add_label(graph, model._task.likeliest_of, model.classes)
    return graph


def portable_graph(model: Model[Any, Any]) -> onnx.ModelProto:
    """Return a graph that takes one image of the model's size, as (1, 3, size, size) floats from 0 to 1."""
    size = model._network.size
    return _traced(PortableNetwork(model._network, output_names(model)), model, torch.zeros(1, 3, size, size), None)


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Hide the advice that torch's exporter has for the authors of networks."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RegraftError(f"torch cannot export this model ({reason}). Fit it with another --encoder.") from error
    finally:
        log.setLevel(level)


def _traced(module: nn.Module, model: Model[Any, Any], example: Tensor, dynamic_shapes: Any) -> onnx.ModelProto:
    graph = traced(module, output_names(model), example, dynamic_shapes)
    graph.metadata_props.add(key="classes", value=json.dumps(model.classes))
    return graph


def traced(module: nn.Module, names: Sequence[str], example: Tensor, dynamic_shapes: Any) -> onnx.ModelProto:
    with quiet_exporter():
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[INPUT],
            output_names=list(names),
            opset_version=_OPSET,
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program is not None
    # torch leaves large constants to be transposed at run time, where they could not be stored in 8 bits.
    optimizer.fold_constants(program.model, input_size_limit=_MOST_FOLDED, output_size_limit=_MOST_FOLDED)
    optimizer.remove_unused_nodes(program.model)
    graph = program.model_proto
    for node in graph.graph.node:  # they hold stack traces, with the paths of this machine
        del node.metadata_props[:]
    return graph


def _add_label(graph: onnx.ModelProto, probabilities: str, classes: tuple[str, ...]) -> None:
    """Add the output `label`, the name of the likeliest class."""
    helper = onnx.helper
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(classes, object), "classes"))
    graph.graph.node.append(helper.make_node("ArgMax", [probabilities], ["likeliest"], axis=1, keepdims=0))
    graph.graph.node.append(helper.make_node("Gather", ["classes", "likeliest"], ["label"]))
    graph.graph.output.append(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None]))
