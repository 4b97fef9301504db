"""A network as an ONNX graph, in one of two forms: for images of any size, or portable between runtimes."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import PIL
import torch
import torch.nn.functional as F
from onnxscript import optimizer
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.features.tiled import TiledBranch
from regraft.pipeline.exporting.portable import PortableNetwork
from regraft.pipeline.exporting.tiles import GraphTiling
from regraft.tasks.fitted_model import FittedModel

INPUT = "images"
_OPSET = 18  # the first whose Resize can antialias
_MOST_FOLDED = 2**26  # values of one constant
_PILLOW_HAS_TWO_ORDERS = int(PIL.__version__.partition(".")[0]) >= 13


class _FromPixels(nn.Module):
    """The network with the resizing that the image reader does for `predict`."""

    def __init__(self, model: FittedModel[Any, Any]) -> None:
        super().__init__()
        self.network, self.frame, self.names = deepcopy(model.network), model.frame, model.export_names
        self.at_image_size = model.at_image_size
        self.tiling: GraphTiling | None = None
        self.in_either_order = False
        for branch in self.network.modules():
            if isinstance(branch, TiledBranch):
                branch.tiling = self.tiling = GraphTiling(**asdict(branch.tiling))
                # Pillow's order of resizing matters most to outputs that rest on single patches, such as boxes. To
                # follow it takes a second resizing, whose time is small only beside that of a transformer.
                self.in_either_order = branch.branch.encoder.is_transformer

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        frame = self.tiling.frame_for(pixels.shape[2], pixels.shape[1]) if self.tiling else self.frame
        images = resized_as_by_pillow(pixels, frame, self.in_either_order)
        outputs = self.at_image_size(self.network(images), *pixels.shape[1:3])
        return tuple(outputs[name] for name in self.names)


def resized_as_by_pillow(pixels: Tensor, frame: tuple[int, int], in_either_order: bool) -> Tensor:
    """Return (images, height, width, 3) uint8 pixels as (images, 3, new height, new width) floats from 0 to 1.

    `frame` is the new (width, height). Like Pillow, this resizes the width and then the height, and rounds to bytes
    after each, as an encoder's features of a smooth, enlarged image depend on that rounding. Where the height loses
    over twice as many pixels as the width, Pillow starts with it, and a quarter of the values then differ by 1/255.
    To follow that too, a graph must resize `in_either_order`, and pick one result.
    """
    height, width = pixels.shape[1:3]

    def by_way_of(halfway: tuple[int, int]) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float()
        for shape in (halfway, frame[::-1]):
            images = (F.interpolate(images, shape, mode="bicubic", antialias=True) + 0.5).floor().clamp(0, 255)
        return images / 255

    if not (in_either_order and _PILLOW_HAS_TWO_ORDERS):
        return by_way_of((height, frame[0]))
    lost_rows, lost_columns = (torch.scalar_tensor(lost) for lost in (height - frame[1], width - frame[0]))
    starts_with_height = lost_rows > 2 * lost_columns.clamp(min=0)
    return torch.where(starts_with_height, by_way_of((frame[1], width)), by_way_of((height, frame[0])))


def flexible_graph(model: FittedModel[Any, Any]) -> onnx.ModelProto:
    """Return a graph that takes any number of uint8 images of any size, and also names the likeliest class."""
    (width, height), free = model.frame, torch.export.Dim.DYNAMIC
    example = torch.zeros(2, height + 3, width + 5, 3, dtype=torch.uint8)
    graph = _traced(_FromPixels(model), model, example, ({0: free, 1: free, 2: free},))
    if label_from := model.task_definition.label_from:
        _add_label(graph, label_from, model.classes)
    return graph


def portable_graph(model: FittedModel[Any, Any]) -> onnx.ModelProto:
    """Return a graph that takes one image of the model's size, as (1, 3, height, width) floats from 0 to 1."""
    network = PortableNetwork(model.network, model.export_names, model.at_image_size)
    return _traced(network, model, torch.zeros(1, 3, *model.frame[::-1]), None)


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


def _traced(module: nn.Module, model: FittedModel[Any, Any], example: Tensor, dynamic_shapes: Any) -> onnx.ModelProto:
    with quiet_exporter():
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[INPUT],
            output_names=model.export_names,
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
    for key, value in ({"classes": model.classes} | model.export_facts()).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph


def _add_label(graph: onnx.ModelProto, probabilities: str, classes: tuple[str, ...]) -> None:
    """Add the output `label`, the name of the likeliest class."""
    helper = onnx.helper
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(classes, object), "classes"))
    graph.graph.node.append(helper.make_node("ArgMax", [probabilities], ["likeliest"], axis=1, keepdims=0))
    graph.graph.node.append(helper.make_node("Gather", ["classes", "likeliest"], ["label"]))
    graph.graph.output.append(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None]))
