"""How an R-CNN finds the objects in an image, and how it is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation
from regraft.networks.augment.views import as_images
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.runtime.inference import Inference
from regraft.tasks.detection.model import Detector, detection
from regraft.tasks.detection.rcnn.design import DetectorDesign
from regraft.tasks.detection.rcnn.network import build_detector
from regraft.tasks.detection.task import Detection
from regraft.tasks.task import Outputs

_BACKBONE = "backbone."  # left off in the folder, so that the encoder's weights have the names of an encoder folder's
_MASK_OFFSET = 0.5  # torchvision cuts the masks that it trains on half a pixel below and to the right of their boxes


class RcnnDetector(Detector):
    def __init__(
        self,
        task: Detection,
        network: nn.Module,
        *,
        design: DetectorDesign,
        cut: str,
        scale: DepthScale,
        inference: Inference,
    ) -> None:
        super().__init__(task, network, head=design.head, cut=cut, scale=scale, inference=inference)
        self.design = design

    def candidates(self, images: ImageSet) -> Iterator[tuple[Decoded, Outputs] | str]:
        def compute(image: Decoded | str) -> tuple[Decoded, Outputs] | str:
            if isinstance(image, str):
                return image
            resized = Image.fromarray(image.pixels)
            resized.thumbnail((self.design.long_side(image.size),) * 2)
            batch = as_images(torch.from_numpy(np.array(resized)[None]).to(self.inference.device))
            (found,) = self.network(list(batch))
            return image, {"candidates": _in_original_pixels(found, resized.size, image.size, self.classes)}

        decoded = read_all(images.items, self.design.size, self.scale, keep_aspect=True)
        return self.inference.run(self.network, compute, decoded)

    def description(self) -> list[tuple[str, str]]:
        design = self.design
        pyramid = f"a feature pyramid {design.pyramid_width} wide over {', '.join(design.stages)}"
        return [
            ("What it is", f"{design.head}, on {pyramid}"),
            ("Left as pretrained", f"the layers up to {self.cut}"),
            ("Images", f"up to {design.size} px, with anchor boxes from {design.anchor_sizes[0][0]:.0f} px"),
        ]

    def require_export(self) -> None:
        raise RegraftError(
            "An R-CNN cannot be exported to ONNX. Fit with --head light, or for its encoder name a folder."
        )

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        config = {"design": asdict(self.design)}
        return config, {name.removeprefix(_BACKBONE): tensor for name, tensor in self.network.state_dict().items()}

    @classmethod
    def from_contents(
        cls,
        task: Detection,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        design = DetectorDesign(**config["design"])
        network = build_detector(Encoder(EncoderSpec.from_json(config["encoder"])), design, len(task.classes))
        network.load_state_dict({name: weights.get(name.removeprefix(_BACKBONE)) for name in network.state_dict()})
        return cls(task, network, design=design, cut=config["cut"], scale=scale, inference=inference)


def _in_original_pixels(
    found: dict[str, Tensor], resized: tuple[int, int], original: tuple[int, int], classes: Sequence[str]
) -> list[Annotation]:
    found = {name: values.cpu() for name, values in found.items()}
    zoom, objects = np.divide(original, resized), []
    for row, corners in enumerate(found["boxes"].numpy().reshape(-1, 2, 2)):
        grid = found["masks"][row, 0].numpy() if "masks" in found else None
        mask = None if grid is None else masks.pasted(grid, corners, zoom, original, _MASK_OFFSET)
        label = classes[int(found["labels"][row]) - 1]
        objects.append(detection(label, (corners * zoom).ravel().tolist(), mask, float(found["scores"][row])))
    return objects
