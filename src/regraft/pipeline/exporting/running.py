"""Running an exported graph in ONNX Runtime, to check its answers and to time it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from regraft.networks.runtime.timing import median_seconds
from regraft.pipeline.exporting.graphs import INPUT, quiet_exporter
from regraft.pipeline.exporting.portable import PortableNetwork
from regraft.tasks.fitted_model import FittedModel


class Session:
    """A graph of either form, which is given images as a pixel store holds them. 0 `threads` stands for all."""

    def __init__(self, content: bytes | Path, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._is_portable = self._session.get_inputs()[0].type == "tensor(float)"

    def run(self, pixels: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        """Return the named outputs for (images, height, width, 3) uint8 pixels."""
        if not self._is_portable:
            return self._session.run(names, self._inputs(pixels))
        by_image = [self._session.run(names, self._inputs(image[None])) for image in pixels]
        return [np.concatenate(output) for output in zip(*by_image, strict=True)]

    def seconds(self, frame: tuple[int, int]) -> float:
        """Return the time for one image that already has the model's width and height."""
        inputs = self._inputs(np.random.default_rng(0).integers(0, 256, (1, *frame[::-1], 3), np.uint8))
        return median_seconds(lambda: self._session.run(None, inputs))

    def _inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        if self._is_portable:
            return {INPUT: np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255}
        return {INPUT: pixels}


def onnx_seconds(model: FittedModel[Any, Any]) -> float:
    """Return the time that the model's portable file would take for one image, on one core."""
    portable, example = (
        PortableNetwork(model.network, model.export_names, model.at_image_size).eval(),
        torch.zeros(1, 3, *model.frame[::-1]),
    )
    content: Any = io.BytesIO()
    with quiet_exporter():  # the tracing exporter covers fewer networks than the usual one, but is much quicker
        torch.onnx.export(portable, (example,), content, input_names=[INPUT], dynamo=False)
    return Session(content.getvalue(), threads=1).seconds(model.frame)
