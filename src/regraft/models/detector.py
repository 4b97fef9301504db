"""A fitted detector with all that it needs to predict, and its folder."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.augment.views import as_images
from regraft.base.errors import RegraftError, some
from regraft.base.files import PathLike
from regraft.base.progress import progress
from regraft.data import masks
from regraft.data.annotations import Annotation, SceneSet
from regraft.data.depth import DepthScale
from regraft.data.image_set import ImageSet
from regraft.data.reader import Decoded, read_all
from regraft.data.sources import Data
from regraft.models.folder import damage_named, folder_for_model, read_weights, write_folder
from regraft.networks.detector import build_detector
from regraft.networks.detector_design import DetectorDesign
from regraft.networks.encoder import Encoder, EncoderSpec
from regraft.runtime.inference import Inference
from regraft.runtime.processes import gather_objects, process_count, rank
from regraft.runtime.seeds import seeded
from regraft.tasks.average_precision import DetectionScores, Scored, classes_in, score
from regraft.tasks.detection import Listing, Row, open_listing

_BACKBONE = "backbone."  # left off in the folder, so that its encoder lies where an encoder folder's does


class Seen(NamedTuple):
    image: Decoded
    annotations: list[Annotation]


class Detector:
    """What `fit` and `load` return for COCO data. `validation` and `test` are the scores that `fit` measured."""

    def __init__(
        self,
        network: nn.Module,
        category_ids: dict[str, Any],
        design: DetectorDesign,
        cut: str,
        scale: DepthScale,
        inference: Inference,
    ) -> None:
        self._network, self._design, self._scale, self._inference = network, design, scale, inference
        self._category_ids, self.classes, self.head, self.cut = category_ids, tuple(category_ids), design.head, cut
        self.validation: DetectionScores | None = None
        self.test: DetectionScores | None = None

    def __repr__(self) -> str:
        return f"<regraft detector: {len(self.classes)} classes, head {self.head}>"

    def predict(self, images: Data) -> list[Row]:
        """A row of COCO's results format for each object that is found."""
        return list(result_rows(self, open_listing(images)))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `load` opens on any machine, offline."""
        write_detector(self, folder_for_model(folder, overwrite))


def write_detector(detector: Detector, folder: Path) -> None:
    network: Any = detector._network
    config = {
        "classes": detector.classes,
        "category_ids": list(detector._category_ids.values()),
        "cut": detector.cut,
        "encoder": asdict(network.backbone.encoder.spec),
        "design": asdict(detector._design),
        "preprocessing": {"frame": "whole", "depth": asdict(detector._scale)},
        "validation": detector.validation and asdict(detector.validation),
        "test": detector.test and asdict(detector.test),
    }
    write_folder(folder, "detector", config, {k.removeprefix(_BACKBONE): v for k, v in network.state_dict().items()})


def read_detector(folder: Path, config: dict[str, Any], inference: Inference) -> Detector:
    with damage_named(folder), seeded(0):
        design, ids = (
            DetectorDesign.from_json(config["design"]),
            zip(config["classes"], config["category_ids"], strict=True),
        )
        network = build_detector(Encoder(EncoderSpec.from_json(config["encoder"])), design, len(config["classes"]))
        weights = read_weights(folder)
        network.load_state_dict({key: weights.get(key.removeprefix(_BACKBONE)) for key in network.state_dict()})
        scale = DepthScale.from_json(config["preprocessing"]["depth"])
        detector = Detector(network, dict(ids), design, config["cut"], scale, inference)
        detector.validation, detector.test = (
            config[name] and DetectionScores.from_json(config[name]) for name in ("validation", "test")
        )
    return detector


def detections(detector: Detector, images: ImageSet) -> Iterator[Seen | str]:
    """What is found in each image, or why it cannot be read."""
    design, inference = detector._design, detector._inference

    def compute(image: Decoded | str) -> Seen | str:
        if isinstance(image, str):
            return image
        pixels = Image.fromarray(image.pixels)
        pixels.thumbnail((design.long_side(image.size),) * 2)
        (found,) = detector._network(list(as_images(torch.from_numpy(np.array(pixels)[None]).to(inference.device))))
        return Seen(image, _things(found, pixels.size, image.size, detector.classes))

    decoded = read_all(images.items, design.size, detector._scale, keep_aspect=True)
    with progress("Detecting", len(images)) as advance:
        for result in inference.run(detector._network, compute, decoded):
            yield result
            advance(1)


def _things(found: dict[str, Tensor], seen: tuple[int, int], size: tuple[int, int], classes: Any) -> list[Annotation]:
    found = {name: values.cpu() for name, values in found.items()}
    zoom, things = np.divide(size, seen), []
    for row, corners in enumerate(found["boxes"].numpy().reshape(-1, 2, 2)):
        mask = masks.pasted(found["masks"][row, 0].numpy(), corners, zoom, size) if "masks" in found else None
        (left, top), (right, bottom) = (corners * zoom).tolist()
        box = round(left, 2), round(top, 2), round(right - left, 2), round(bottom - top, 2)
        things.append(Annotation(classes[found["labels"][row] - 1], box, mask, round(float(found["scores"][row]), 6)))
    return things


def result_rows(detector: Detector, listing: Listing, draw: Path | None = None) -> Iterator[Row]:
    return listing.rows(detections(detector, listing.images), detector._category_ids, draw)


def check_scorable(truth: SceneSet, known: tuple[str, ...]) -> None:
    if not set(present := classes_in(truth)) & set(known):
        found = f"the classes {some(present)}, and shares none with the training images ({some(known)})"
        raise RegraftError(f"{truth.images.origin} has {found if present else 'no objects'}. Check its annotations.")


def judge(detector: Detector, truth: SceneSet) -> Scored:
    """Each image is run once, by one of the processes."""
    own = np.arange(rank(), len(truth), process_count())
    results = [
        [] if isinstance(seen, str) else seen.annotations for seen in detections(detector, truth.images.subset(own))
    ]
    parts = gather_objects(results)
    found = [parts[row % len(parts)][row // len(parts)] for row in range(len(truth))]
    return score(truth, found, detector.classes, detector.head == "mask-rcnn")
