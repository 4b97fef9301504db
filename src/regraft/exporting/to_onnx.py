"""A classifier as one ONNX file: pixels in, probabilities and class names out. It needs the extra `export`."""

import json
import logging
import warnings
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
from regraft.models.classifier import Classifier
from regraft.models.model import Model, Output, outputs
from regraft.runtime.inference import Inference

_OPSET = 18  # the first whose Resize can antialias
_TOLERANCE = 1e-3


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        images = F.interpolate(as_images(pixels), (self.classifier.size,) * 2, mode="bicubic", antialias=True)
        logits, unfamiliar = self.classifier(images.clamp(0, 1))
        return logits.softmax(dim=1), unfamiliar


def write_onnx(model: Model, path: Path) -> None:
    exact = Model(deepcopy(model._classifier), model.classes, model.cut, model._scale, Inference.on("cpu", "float32"))
    graph = _traced(exact._classifier.cpu())
    _add_labels(graph, model.classes)
    content = graph.SerializeToString()
    _check(content, exact, path)
    write_bytes(path, content)


def _traced(classifier: Classifier) -> Any:
    example, free = (
        torch.zeros(2, classifier.size + 3, classifier.size + 5, 3, dtype=torch.uint8),
        torch.export.Dim.DYNAMIC,
    )
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Whole(classifier).eval(),
                (example,),
                input_names=["images"],
                output_names=["probabilities", "unfamiliar"],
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


def _add_labels(graph: Any, classes: tuple[str, ...]) -> None:
    helper, text = onnx.helper, onnx.TensorProto.STRING
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(classes, object), "classes"))
    graph.graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["likeliest"], axis=1, keepdims=0))
    graph.graph.node.append(helper.make_node("Gather", ["classes", "likeliest"], ["label"]))
    graph.graph.output.append(helper.make_tensor_value_info("label", text, [None]))
    graph.metadata_props.add(key="classes", value=json.dumps(classes))


def _check(content: bytes, model: Model, path: Path) -> None:
    """Against `predict`, on blotches from coarse to fine, at two batch sizes that differ from the traced one."""
    size, random = model._classifier.size, np.random.default_rng(0)
    blotches = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)) for n in (2, 4, 8, 32))
    images = np.stack([np.asarray(each.resize((size, size))) for each in blotches])
    ours = np.exp([each.log_probabilities for each in outputs(model, open_images(images)) if isinstance(each, Output)])
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    results = [session.run(["probabilities", "label"], {"images": batch}) for batch in (images[:1], images[1:])]
    theirs, labels = (np.concatenate(parts) for parts in zip(*results, strict=True))
    of_labels = ours[np.arange(len(ours)), [model.classes.index(label) for label in labels]]
    gap = max(np.abs(theirs - ours).max(), (ours.max(axis=1) - of_labels).max())
    if not gap <= _TOLERANCE:
        raise RegraftError(
            f"{path} was not written, as its probabilities differ from those of `predict` by {gap:.4f}. "
            "Upgrade onnxscript and onnxruntime."
        )
