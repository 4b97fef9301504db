"""An anomaly model as ONNX: its score, its map and the decision, for frames of the shape that it was fitted to."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.core.files import write_bytes, write_json
from regraft.core.progress import say
from regraft.core.text import counted, significant
from regraft.data.image_set import ImageSet
from regraft.data.images.reader import Decoded, read_all
from regraft.networks.augment.views import as_images
from regraft.pipeline.exporting.graphs import INPUT, traced
from regraft.pipeline.exporting.int8 import quantised
from regraft.pipeline.exporting.portable import PortableNetwork
from regraft.pipeline.exporting.running import Session
from regraft.pipeline.exporting.to_onnx import DESCRIPTION_FORMAT, MOST_LOSS, description_path
from regraft.tasks.anomaly.model import AnomalyModel, AnomalyNetwork

OUTPUTS = ("score", "map", "defect")
_TOLERANCE = 0.02  # in scores, of which normal images spread by 1


class _FromPixels(nn.Module):
    def __init__(self, network: AnomalyNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        width, height = self.network.branch.tiling.usual_frame
        frames = F.interpolate(as_images(pixels), (height, width), mode="bicubic", antialias=True)
        outputs = self.network(frames.clamp(0, 1))
        return tuple(outputs[name] for name in OUTPUTS)


def write_anomaly_onnx(model: AnomalyModel, path: Path, *, portable: bool, int8: bool, images: ImageSet | None) -> None:
    """Write the file. `images` are those to compare its decisions with the model's on."""
    network = deepcopy(model._network).cpu()
    graph = anomaly_graph(network, portable)
    graph.metadata_props.add(key="classes", value=json.dumps(model.classes))
    graph.metadata_props.add(key="threshold", value=json.dumps(float(network.threshold)))
    content = graph.SerializeToString()

    frame, random = network.branch.tiling.usual_frame, np.random.default_rng(0)
    blotches = np.asarray(Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize(frame))
    ours, theirs = _scores(network, Session(content), blotches)
    if not abs(ours - theirs) <= _TOLERANCE + 1e-3 * abs(ours):
        raise RegraftError(
            f"{path} was not written, as it scores {theirs:.2f} where `predict` scores {ours:.2f}. "
            "Upgrade onnxscript and onnxruntime."
        )
    if int8:
        content = quantised(graph, products=False).SerializeToString()
    if images is not None:
        _compare(network, Session(content), images, model, path)
    if portable:
        write_json(description_path(path), _description(model))
    write_bytes(path, content)
    say("The file has {} MB. It reads every image at {}×{} px.".format(significant(len(content) / 1e6), *frame))


def anomaly_graph(network: AnomalyNetwork, portable: bool) -> onnx.ModelProto:
    width, height = network.branch.tiling.usual_frame
    if portable:
        return traced(PortableNetwork(network, OUTPUTS), OUTPUTS, torch.zeros(1, 3, height, width), None)
    example, free = torch.zeros(2, height + 3, width + 5, 3, dtype=torch.uint8), torch.export.Dim.DYNAMIC
    return traced(_FromPixels(network), OUTPUTS, example, ({0: free, 1: free, 2: free},))


@torch.no_grad()
def _scores(network: AnomalyNetwork, session: Session, pixels: np.ndarray) -> tuple[float, float]:
    """Return the model's and the file's score for one frame."""
    ours = network(as_images(torch.from_numpy(np.array(pixels)[None])))["score"]
    return float(ours[0]), float(session.run(pixels[None], ["score"])[0][0])


def _compare(network: AnomalyNetwork, session: Session, images: ImageSet, model: AnomalyModel, path: Path) -> None:
    frame = network.branch.tiling.usual_frame
    frames = read_all(images.items, max(frame), model._scale, keep_aspect=lambda _: frame)
    scores = np.array([_scores(network, session, each.pixels) for each in frames if isinstance(each, Decoded)])
    if not len(scores):
        raise RegraftError(f"No image in {images.origin} can be read. Check the files.")
    ours, theirs = (scores > float(network.threshold)).T
    figures = f"The file changes the model's answer for {(ours != theirs).sum():,} of {counted(len(ours), 'image')}."
    if round(float(np.mean(ours != theirs)), 6) > MOST_LOSS:
        raise RegraftError(f"{path} was not written, as it loses more than one point. {figures} Leave --int8 out.")
    say(figures)


def _description(model: AnomalyModel) -> dict[str, Any]:
    width, height = model._network.branch.tiling.usual_frame
    return {
        "format": DESCRIPTION_FORMAT,
        "task": model.task,
        "width": width,
        "height": height,
        "input": {
            "name": INPUT,
            "shape": [1, 3, height, width],
            "type": "float32",
            "colours": "RGB, from 0 to 1",
            "resizing": "the whole upright image, resized with an antialiased bicubic filter",
        },
        "outputs": OUTPUTS,
        "classes": model.classes,
        "threshold": float(model._network.threshold),
    }
