"""A fitted classifier with all that it needs to predict, and its folder."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from regraft.augment.views import as_images
from regraft.base.files import PathLike
from regraft.base.progress import progress
from regraft.data.depth import DepthScale
from regraft.data.image_set import ImageSet
from regraft.data.reader import Decoded, read_all
from regraft.data.sources import Data, open_images
from regraft.measure.scores import Scores
from regraft.models.classifier import Classifier
from regraft.models.folder import damage_named, folder_for_model, read_weights, write_folder
from regraft.runtime.inference import Inference
from regraft.runtime.seeds import seeded


@dataclass(frozen=True, slots=True)
class Prediction:
    """An image that cannot be read has an `error`, and nothing else."""

    file: str
    label: str | None = None
    confidence: float | None = None
    unfamiliar: bool | None = None
    error: str | None = None


class Output(NamedTuple):
    log_probabilities: np.ndarray
    unfamiliar: bool


class Model:
    """What `fit` and `load` return. `validation` and `test` are the scores that `fit` measured, or None."""

    def __init__(
        self, classifier: Classifier, classes: tuple[str, ...], cut: str, scale: DepthScale, inference: Inference
    ) -> None:
        self._classifier, self._scale, self._inference = classifier.eval(), scale, inference
        self.classes, self.head, self.cut = classes, classifier.head_name, cut
        self.validation: Scores | None = None
        self.test: Scores | None = None

    def __repr__(self) -> str:
        return f"<regraft.Model: {len(self.classes)} classes, cut at {self.cut}, head {self.head}>"

    def predict(self, images: Data) -> list[Prediction]:
        """A prediction for each image, in order."""
        return list(predictions(self, open_images(images)))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `load` opens on any machine, offline."""
        write_model(self, folder_for_model(folder, overwrite))


def head_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model._classifier.head.parameters())


def write_model(model: Model, folder: Path) -> None:
    classifier = model._classifier
    config = {
        "classes": model.classes,
        "cut": model.cut,
        **classifier.to_json(),
        "preprocessing": {"size": classifier.size, "frame": "whole", "depth": asdict(model._scale)},
        "validation": model.validation and asdict(model.validation),
        "test": model.test and asdict(model.test),
    }
    write_folder(folder, "classifier", config, classifier.state_dict())


def read_model(folder: Path, config: dict[str, Any], inference: Inference) -> Model:
    with damage_named(folder), seeded(0):
        classifier = Classifier.from_json(config, len(config["classes"]))
        classifier.load_state_dict(read_weights(folder))
        scale = DepthScale.from_json(config["preprocessing"]["depth"])
        model = Model(classifier, tuple(map(str, config["classes"])), config["cut"], scale, inference)
        model.validation, model.test = (
            config[name] and Scores.from_json(config[name]) for name in ("validation", "test")
        )
    return model


def outputs(model: Model, images: ImageSet) -> Iterator[Output | str]:
    """The classifier's output for each image, or why it cannot be read. Only a few images are held at a time."""
    classifier, inference = model._classifier, model._inference

    def compute(batch: list[Decoded | str]) -> list[Output | str]:
        computed: Iterator[Output] = iter(())
        if readable := [result.pixels for result in batch if isinstance(result, Decoded)]:
            logits, unfamiliar = classifier(as_images(torch.from_numpy(np.stack(readable)).to(inference.device)))
            computed = map(Output, logits.log_softmax(dim=1).cpu().numpy(), unfamiliar.tolist())
        return [result if isinstance(result, str) else next(computed) for result in batch]

    results, step = read_all(images.items, classifier.size, model._scale), inference.batch_size(classifier.size)
    with progress("Predicting", len(images)) as advance:
        for batch in inference.run(classifier, compute, iter(lambda: list(islice(results, step)), [])):
            yield from batch
            advance(len(batch))


def predictions(model: Model, images: ImageSet) -> Iterator[Prediction]:
    images.warn_of_skipped()
    for item, output in zip(images.items, outputs(model, images), strict=True):
        if isinstance(output, str):
            yield Prediction(item.name, error=output)
        else:
            best = int(output.log_probabilities.argmax())
            yield Prediction(
                item.name, model.classes[best], float(np.exp(output.log_probabilities[best])), output.unfamiliar
            )
