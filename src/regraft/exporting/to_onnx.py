"""A model as one ONNX file, from the pixels of an image to its answer. It needs the extra `export`."""

import json
import logging
import warnings
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from regraft.augment.views import as_images
from regraft.base.errors import RegraftError
from regraft.base.files import write_bytes
from regraft.data.sources import open_images
from regraft.models.model import Model, Network
from regraft.runtime.inference import Inference

_OPSET = 18  # the first whose Resize can antialias
_TOLERANCE = 1e-3


class _FromPixels(nn.Module):
    """The network with the resizing that the image reader does for `predict`."""

    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.names = names

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = F.interpolate(as_images(pixels), (self.network.size,) * 2, mode="bicubic", antialias=True)
        outputs = self.network(images.clamp(0, 1))
        return tuple(outputs[name] for name in self.names)


def write_onnx(model: Model[Any, Any], path: Path) -> None:
    network, task = deepcopy(model._network).cpu(), model._task
    names = [*task.output_names, "unfamiliar"]
    graph = _traced(_FromPixels(network, names))
    graph.metadata_props.add(key="classes", value=json.dumps(model.classes))
    if task.likeliest_of:
        _add_label(graph, task.likeliest_of, model.classes)
    content = graph.SerializeToString()
    exact = Model(
        task, network, head=model.head, cut=model.cut, scale=model._scale, inference=Inference.on("cpu", "float32")
    )
    _check(content, exact, path)
    write_bytes(path, content)


def _traced(module: _FromPixels) -> Any:
    size, free = module.network.size, torch.export.Dim.DYNAMIC
    example = torch.zeros(2, size + 3, size + 5, 3, dtype=torch.uint8)
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=["images"],
                output_names=list(module.names),
                opset_version=_OPSET,
                dynamic_shapes=({0: free, 1: free, 2: free},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RegraftError(f"torch cannot export this model ({reason}). Fit it with another --encoder.") from error
    finally:
        log.setLevel(level)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # they hold stack traces, with the paths of this machine
        del node.metadata_props[:]
    return graph


def _add_label(graph: Any, probabilities: str, classes: tuple[str, ...]) -> None:
    """Add the output `label`, the name of the likeliest class."""
    helper = onnx.helper
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(classes, object), "classes"))
    graph.graph.node.append(helper.make_node("ArgMax", [probabilities], ["likeliest"], axis=1, keepdims=0))
    graph.graph.node.append(helper.make_node("Gather", ["classes", "likeliest"], ["label"]))
    graph.graph.output.append(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None]))


def _check(content: bytes, model: Model[Any, Any], path: Path) -> None:
    """Compare the file with `predict` on blotches from coarse to fine, in two batch sizes other than the traced one."""
    size, random = model._network.size, np.random.default_rng(0)
    blotches = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)) for n in (2, 4, 8, 32))
    images = np.stack([np.asarray(each.resize((size, size))) for each in blotches])
    name = model._task.output_names[0]
    ours = np.stack(
        [outputs[name] for _, outputs in model._each_image(open_images(images)) if isinstance(outputs, dict)]
    )
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    theirs = np.concatenate([session.run([name], {"images": batch})[0] for batch in (images[:1], images[1:])])
    gap = np.abs(theirs - ours).max() / max(1, np.abs(ours).max())
    if not gap <= _TOLERANCE:
        raise RegraftError(
            f"{path} was not written, as its answers differ from those of `predict` by {gap:.4f}. "
            "Upgrade onnxscript and onnxruntime."
        )
